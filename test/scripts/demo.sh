#!/bin/bash
# make demo: replicates a pgbench database under load between two throwaway servers, then
# damages the subscriber, finds the damage and mends it. It takes the variables of sandbox.sh.

source "$(dirname "$0")/sandbox.sh"

# The servers listen only on sockets in a folder that nobody else can enter.
declare -A port=([publisher]=5441 [subscriber]=5442)

dsn()
{
	echo "host=$sockets port=${port[$1]} user=postgres dbname=postgres"
}

# start SERVER [SETTINGS]
start()
{
	as_server_user initdb -D "$1" -U postgres -A trust --no-sync >/dev/null
	cat "${2:-/dev/null}" >>"$1/postgresql.conf"
	as_server_user pg_ctl -s -w -D "$1" -l "$1.log" -o "-h '' -k $sockets -p ${port[$1]}" start
}

clean_up()
{
	stop_servers
	wait
	rm -rf publisher subscriber "$sockets"
}

step()
{
	printf '\n== %s\n' "$1"
}

# on SERVER STATEMENT [OPTIONS OF PSQL]
on()
{
	echo "$1=# $2"
	psql -Xq -v ON_ERROR_STOP=1 -P pager=off -P footer=off "${@:3}" -c "$2" "$(dsn "$1")"
}

contents()
{
	psql -XqAt -F ' ' -v ON_ERROR_STOP=1 -f "$work/source/test/lib/contents.sql" "$(dsn "$1")"
}

status='SELECT subscription, state, lag, pending_transactions, applied_lsn FROM replicate.status;'
wait_for_sync="SELECT replicate.wait_for_sync('copy');"

enter_sandbox
sockets=$(as_server_user mktemp -d)
trap clean_up EXIT

step "Starting a publisher, and a plain, empty subscriber (logs in $run)"
start publisher "$work/source/test/publisher.conf"
start subscriber

step "Loading customers and pgbench's tables, and running pgbench for 10 seconds"
on publisher "CREATE TABLE customer (id int PRIMARY KEY, name text);"
on publisher "INSERT INTO customer SELECT n, 'Customer ' || n FROM generate_series(1, 10000) n;"
pgbench -i -q -s 5 "$(dsn publisher)" 2>pgbench.log
pgbench -n -c 4 -T 10 "$(dsn publisher)" &>>pgbench.log &
load=$!

step "Setting up replication meanwhile"
on publisher "CREATE EXTENSION replicate;"
on publisher "SELECT replicate.create_publication('bank', schemas => '{public}');" -o /dev/null
on publisher "SELECT replicate.create_subscription('copy', 'bank', '$(dsn subscriber)');" \
	-o /dev/null
on publisher "$wait_for_sync" -o /dev/null
on publisher "$status"

# Delivery would repair a damaged row that pgbench writes to, so these are in a table of their own.
step "Damaging the subscriber"
on subscriber "DELETE FROM customer WHERE id IN (17, 4242);"
on subscriber "UPDATE customer SET name = 'Mallory' WHERE id = 99;"
on subscriber "INSERT INTO customer VALUES (0, 'Nobody');"

step "Finding the damage"
on publisher "SELECT * FROM replicate.validate('copy');"
on publisher "SELECT * FROM replicate.diff('copy', 'customer');"

step "Mending it; the rows that this replaces or removes are kept"
on publisher "SELECT table_name, inserted, updated, deleted FROM replicate.resync('copy');"
on publisher "SELECT table_name, kind, resolution, local_row FROM replicate.conflicts;"

step "Waiting for pgbench to end"
wait $load || die "pgbench failed: see $run/pgbench.log"
grep -E '^(number of transactions actually|tps)' pgbench.log
on publisher "$wait_for_sync" -o /dev/null
on publisher "$status"

step "Comparing the row count and digest of every table"
for server in publisher subscriber; do
	contents $server >$server.contents
	sed "s/^/$server\t/" $server.contents
done
diff publisher.contents subscriber.contents || die "The two sides differ."
printf '\nBoth sides are equal.\n'
