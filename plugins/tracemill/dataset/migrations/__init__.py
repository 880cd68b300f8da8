"""Turns what earlier releases stored into today's form, as it is read. No other code knows of those releases.

The releases are 0.1 (commit 429c5de) and 0.2 (commit f6a8762). tests/data/format-1* holds samples of what they stored.

Module     Release  What was stored                               What becomes of it
columns    both     journal files without today's last columns    each such column gets its field's default
           0.1      shards without metadata, reference and score  those columns are null
           both     shards without origin                         it is `generated`, and no new version keeps them
state      0.1      no list of template arguments                 those of the latest version and the last run
           both     no pinned family defaults                     the defaults that the family had then
           both     no file of makers                             the sessions that passed preflight are its makers
           both     a draft vocabulary from a partial version     the first complete version counts a new one
takedowns  both     prompts and examples without row marks        `forget` knows them by their words
           0.2      takedowns by a conversation's beginning       they cover whatever begins alike, as they did
versions   both     a recipe without today's keys                 those keys get their defaults
           both     a count of duplicates, and no list of them    `verify` expects no list
runs       both     a projection from a stopped trial             it is not shown
replies    both     replies with a wrong prompt or a wrong fault  see that module

Two things need no code. A JSON document gets the default of each field that it lacks, so every new field needs one. A
document without a checksum, as 0.1 wrote them, is read unchecked.

A run that an earlier release began is not migrated. It can be looked at, but `require_runnable` refuses its steps.
"""
