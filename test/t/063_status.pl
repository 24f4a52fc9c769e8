# Why a subscriber is behind: status, progress, trace and pg_stat_activity.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'behind', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE bulk (id int PRIMARY KEY, note text);
}, on_conflict => 'stop');

sub waits_for
{
	my ($pattern, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return ok(
		wait_until(
			sub { "$pattern; the status is " . $pub->status('*') },
			sub { $pub->status('waiting_for') =~ $pattern }),
		$test_name);
}

sub worker_waits_in
{
	my ($kind, $event) = @_;
	my $is_named = $pub->sql('SHOW server_version_num') >= 170000;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return ok(
		$pub->wait_for(
			"SELECT wait_event_type, wait_event FROM pg_stat_activity
			  WHERE backend_type = 'replicate $kind'",
			'Extension|' . ($is_named ? $event : 'Extension')),
		"the $kind waits in $event");
}

sub trace
{
	my ($timeout) = @_;
	return $pub->sql(
		"SELECT subscription, capture_latency >= '0', delivery_latency >= '0'
		   FROM replicate.trace('p', '$timeout')");
}

my $caught_up = 'SELECT lag, pending_commands, catch_up_in, waiting_for FROM replicate.status';
ok($pub->wait_for($caught_up, '0|0|00:00:00|'), 'a subscriber that has caught up');
worker_waits_in($_, 'ReplicateIdle') for 'launcher', 'manager', 'agent';
worker_waits_in('log reader', 'ReplicateWal');
is(trace('1 min'), 's|t|t', 'a token is timed into the queue and out of it');

# Compiling one of them takes hundreds of times as long as running it.
for my $view (qw(status capture_status progress))
{
	my ($cost) = $pub->sql("EXPLAIN SELECT * FROM replicate.$view") =~ /\.\.([\d.]+) rows/;
	cmp_ok($cost, '<', $pub->sql('SHOW jit_above_cost'), "$view is too cheap for JIT");
}

my $lock = $sub->session("SET application_name = 'report'; BEGIN; LOCK item");
my $holder = $lock->query_safe('SELECT pg_backend_pid()');
enqueue($pub, 'INSERT INTO item VALUES (1), (2)');
waits_for(qr/^a lock on public\.item .*held by process $holder .*report/, 'a lock and its holder');
worker_waits_in('agent', 'ReplicateSubscriber');
my $committed = pending($pub, 'committed_at');
is( $pub->status(
		"pending_transactions, pending_commands,
		 lag BETWEEN round(extract(epoch FROM now() - '$committed'), 3)
		         AND extract(epoch FROM clock_timestamp() - '$committed') + 1"),
	'1|2|t',
	'lag is the age of the oldest pending commit, in seconds');
is(trace('500 ms'), 's|t|', 'a token waits behind it');
is( $pub->status('pending_transactions'),
	pending($pub, 'count(*)'),
	'and is counted as it is listed');
$lock->quit;
ok($pub->wait_for($caught_up, '0|0|00:00:00|'), 'the wait ends with the lock');

# At the last row the subscriber is busy, and not waiting for a lock.
$sub->sql(
	q{
	CREATE FUNCTION dawdle() RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		WHILE NOT pg_try_advisory_xact_lock(1) LOOP PERFORM pg_sleep(0.05); END LOOP;
		RETURN true;
	END $$;
	ALTER TABLE bulk ADD CHECK (id < } . $BULK_ROWS . ' OR dawdle())');
$lock = $sub->session('SELECT pg_advisory_lock(1)');
my ($lsn) = enqueue($pub, bulk_load('bulk'));
$sub->wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
waits_for(qr/^large transaction \Q$lsn\E/, 'a large transaction');
is(pending($pub, 'delivering, commands_done BETWEEN 1 AND commands - 1'),
	't|t', 'how far it has got');
is( $pub->status("rate > 0, catch_up_in BETWEEN '0' AND pending_commands * interval '1 s' / rate"),
	't|t', 'the rate, and the time that the rest will take');
my ($done, $left, $percent, $share) =
  $pub->sql('SELECT bar, 100 * rows_done / rows_total FROM replicate.progress') =~
  /^\[(#+)(\.+)\] +(\d+)%\|(\d+)$/;
is_deeply(
	[ length("$done$left"), length($done), $percent ],
	[ 20, int($share / 5), $share ],
	'a bar of fixed width shows the same');
$lock->quit;
$pub->sync;
is($pub->sql('SELECT count(*) FROM replicate.progress'), 0, 'and goes when it is delivered');

# A stopped process keeps its socket open, as a peer behind a hung network does.
my @frozen = $sub->sql("SELECT DISTINCT pid FROM pg_locks WHERE locktype = 'advisory'");
END { kill 'CONT', @frozen; }
kill 'STOP', @frozen;
$pub->sql('INSERT INTO item VALUES (3)');
waits_for(qr/^the network/, 'a connection that does not answer');
kill 'CONT', splice @frozen;
$pub->sync;

$sub->sql("INSERT INTO item VALUES (4, 'local')");
$pub->pause_subscription;
is(trace('1 min'), 's|t|', 'a token does not wait for a paused subscription');
($lsn) = enqueue($pub, "INSERT INTO item VALUES (4, 'remote')");
$pub->sql($pub->status('hint'));
ok($pub->wait_for_state('stopped'), 'the hint resumes it');
my $error = 'error_table, error_key, error_lsn';
is($pub->status($error), qq[public.item|{"id": 4}|$lsn], 'an error has its table, key and LSN');
$pub->sql($pub->status('hint'));
$pub->sync;
is($sub->sql('SELECT note FROM item WHERE id = 4'), 'remote', 'its hint can be pasted whole');
is($pub->status("state, last_error, $error"), 'replicating||||', 'and clears it');

$sub->sql("ALTER TABLE item ADD CONSTRAINT picky CHECK (note !~ 'bad')");
$pub->sql("INSERT INTO item VALUES (5, E'bad\\nSELECT 1 / 0;')");
$pub->wait_for_state('stopped');
is($pub->status('error_table, error_key'), 'public.item|{"id": 5}',
	"so has a subscriber's refusal");
my $hint = $pub->status('hint');
$sub->sql('ALTER TABLE item DROP CONSTRAINT picky');
$pub->sql($hint);
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'whose hint goes on once the cause is gone');

$pub->pause_capture;
my ($wal, $queue) = split /\|/,
  $pub->sql('SELECT retained_wal, queue_size FROM replicate.capture_status');
$pub->sql(
	'INSERT INTO item SELECT -g, md5(g::text) || md5((-g)::text) FROM generate_series(1, 20000) g');
cmp_ok($pub->sql('SELECT retained_wal FROM replicate.capture_status'),
	'>', $wal + 1e6, 'capture_status shows the WAL that is retained');
is($pub->status('lag, waiting_for'), '|capture, which is paused', 'the lag is unknown meanwhile');
is(trace('200 ms'), 's||', 'and a token gets nowhere');
$pub->sql($pub->status('hint'));
$pub->sync;
cmp_ok(
	$pub->sql('SELECT queue_size FROM replicate.capture_status'),
	'>',
	$queue + 5e5,
	'it shows the size of the queue');

$subscriber->stop;
$pub->sql('INSERT INTO item VALUES (6)');
$pub->wait_for_state('retrying');
waits_for(qr/^the network/, 'a subscriber that is down');

done_testing();
