#!/bin/bash -e
# The real image puts these flags before the user's. Only its command `server` is imitated.
[ "$1" = server ]
chown -R seaweed: /data
GODEBUG=fips140=on exec setpriv --reuid seaweed --regid seaweed --init-groups \
    weed -logtostderr=true server -dir=/data -volume.max=0 -master.volumeSizeLimitMB=1024 "${@:2}"
