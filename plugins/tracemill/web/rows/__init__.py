"""Rows, for the pages and for `tracemill show`.

`files` is one interface over a version's files (`published`), a running journal (`generated`) and the rows in which two
versions differ (`compared`). `sets` has all the files that one list shows. `search` finds the rows in them that match
one of the `filters`. `shown` turns a row into what a page shows, also for a run's `samples`.
"""
