#!/bin/bash -e
# Only the command redis-server loses root. Any other, such as a shell, keeps it.
if [ "$UID $1" = "0 redis-server" ]; then
    chown -R redis /data
    set -- setpriv --reuid redis --regid redis --init-groups "$@"
fi
exec "$@"
