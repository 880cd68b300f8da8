#!/bin/bash -e
# An empty volume gets the account and the database. Connections from other hosts need the password.
if [ "$UID" = 0 ]; then
    chown -R postgres "$PGDATA"
    exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb --auth trust --username "$POSTGRES_USER" --pwfile <(echo "${POSTGRES_PASSWORD:?}")
    echo "CREATE DATABASE $POSTGRES_DB" | postgres --single postgres
    echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
    echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
fi
exec "$@"
