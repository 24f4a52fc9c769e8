# Keeping transactions from a subscriber: skip_transaction and apply_delay.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'skipping', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE bulk (id int PRIMARY KEY, note text);
	CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10);
	CREATE TABLE high PARTITION OF part DEFAULT;
});

sub inserts
{
	my (@ids) = @_;
	return map { "INSERT INTO item VALUES ($_)" } @ids;
}

sub skip_call
{
	my ($lsn) = @_;
	return "SELECT replicate.skip_transaction('s', '$lsn')";
}

sub record_of
{
	my ($lsn) = @_;
	return $pub->sql(
		"SELECT subscription, tables, commands, skipped_at <= now(), applied_at
		   FROM replicate.skipped_transactions WHERE lsn = '$lsn'");
}

# Lets delivery finish, tests which items have arrived, and empties the table for the next scenario.
sub delivers
{
	my ($ids, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->call('resume_subscription', 's') if $pub->status('state') eq 'paused';
	$pub->sync;
	is($sub->sql("SELECT string_agg(id::text, ' ' ORDER BY id) FROM item"), $ids, $test_name);
	$pub->sql('TRUNCATE item');
	return $pub->sync;
}

my $other = Replicate::Database->create($subscriber, 'other');
$pub->subscribe($other, name => 'other');
$pub->sync('other');

$pub->pause_subscription;
$pub->call('pause_subscription', 'other');
my @lsns = enqueue($pub, inserts(1 .. 6));
$pub->sql(skip_call($_)) for @lsns[ 3, 0, 5 ];
$pub->sql('BEGIN;' . skip_call($lsns[1]) . '; ROLLBACK');
is(record_of($lsns[3]), 's|{public.item}|1|t|', 'a skip is confirmed');
is(record_of($lsns[1]), '', 'unless it is rolled back');
is(pending($pub, 'lsn'), join("\n", @lsns[ 1, 2, 4 ]), 'skipped transactions are not pending');
is($pub->status('state, pending_transactions, pending_commands, skipped'),
	'paused|3|3|3', 'the status counts them apart');
$pub->call('resume_subscription', 'other');
converges($pub, $other, 'another subscriber gets them all', subscription => 'other');
$pub->call('drop_subscription', 'other');
delivers('2 3 5', 'the first, a middle and the last one of a batch are left out');
fails_with(
	$pub,
	skip_call($lsns[1]),
	qr/already been delivered/,
	qr/pending_transactions/, 'a delivered transaction is refused');

$pub->pause_subscription;
my ($lsn) = enqueue($pub, 'INSERT INTO part VALUES (1), (11), (12); INSERT INTO item VALUES (1)');
$pub->call('skip_transaction', 's', $lsn, '{part}');
is(record_of($lsn), 's|{public.high,public.low}|3|t|', 'a table stands for its partitions');
is(pending($pub, 'commands, tables'), '1|{"public.item": 1}', 'the other table is still pending');
delivers('1', 'and is delivered');
is($sub->sql('SELECT count(*) FROM part'), 0, 'without the skipped one');

# The agent is at work on a batch of three.
my $lock = $sub->session('BEGIN; INSERT INTO bulk VALUES (-2)');
$pub->pause_subscription;
@lsns = enqueue($pub, inserts(1), 'INSERT INTO bulk VALUES (-2)', inserts(3));
$pub->call('resume_subscription', 's');
$sub->blocked_pid;
is(pending($pub, 'bool_and(delivering)'), 't', 'a batch shows as being delivered');
$pub->sql(skip_call($lsns[1]));
delivers('1 3', 'the rest of an interrupted batch arrives, while the lock is still held');
$lock->quit;

$lock = block_bulk_load($sub, 'bulk');
($lsn) = enqueue($pub, 'INSERT INTO item VALUES (1);' . bulk_load('bulk'), inserts(2));
$sub->blocked_pid;
$pub->sql('BEGIN;' . skip_call($lsn) . '; ROLLBACK');
ok( $pub->wait_for(
		"SELECT delivering AND commands_done > 0 FROM replicate.pending_transactions('s') LIMIT 1"),
	'after a rolled-back skip, a large transaction is delivered anew');
$pub->sql(skip_call($lsn));
delivers('2', 'skipping it rolls back what it has applied');
is($sub->sql('SELECT count(*) FROM bulk'), 0, 'in all its tables');
$lock->quit;

$sub->sql('ALTER TABLE item ADD CHECK (id <> 13)');
$pub->backlog(join ';', inserts(12 .. 14));
$pub->wait_for_state('stopped');
($lsn) = enqueue($pub, inserts(15));
$pub->sql(skip_call($lsn));
is($pub->status('state'), 'stopped', 'a stop outlasts the skip of another transaction');
$pub->sql(skip_call($pub->status('error_lsn')));
delivers('12 14', 'skipping the one at fault restarts the subscription');

$subscriber->stop;
@lsns = enqueue($pub, inserts(1 .. 3));
$pub->sql('SET synchronous_commit = on;' . skip_call($lsns[1]));
crash($publisher);
$subscriber->start;
delivers('1 3', 'a skip works while the subscriber is down, and survives a crash');

# Its commits are asynchronous, so it may have to be served again.
$pub->pause_subscription;
@lsns = enqueue($pub, inserts(1 .. 3));
$pub->sql(skip_call($lsns[1]));
$pub->call('resume_subscription', 's');
$pub->sync;
crash($subscriber);
$pub->sql(inserts(4));
delivers('1 3 4', 'a skip holds after a crash of the subscriber');

$pub->sql("SELECT replicate.alter_subscription('s', apply_delay => '1 hour')");
@lsns = enqueue($pub, inserts(1 .. 2));
ok($pub->wait_for("SELECT waiting_for ~ '^apply_delay' FROM replicate.status"),
	'apply_delay holds transactions back');
is($pub->status('state, pending_transactions, lag > 0'), 'replicating|2|t', 'they count as lag');
$pub->sql(skip_call($lsns[0]));
$pub->sql("SELECT replicate.alter_subscription('s', apply_delay => '0')");
delivers('2', 'a mistake is skipped before it arrives, and a delay of zero releases the rest');

$pub->pause_subscription;
($lsn) = enqueue($pub, 'CREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1)');
$pub->sql(skip_call($lsn));
$pub->sql('INSERT INTO fresh VALUES (2)');
$pub->call('resume_subscription', 's');
$pub->sync;
$pub->sql('INSERT INTO fresh VALUES (3)');
$pub->sync;
is($sub->sql('SELECT count(*) FROM fresh WHERE id > 1'),
	2, 'later rows arrive although the transaction that created their table was skipped');

$sub->sql('ALTER TABLE item DROP CONSTRAINT item_id_check');
make_good($pub);
is_mended($pub, $sub, 'one call makes all of these good');

($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'delayed',
	'CREATE TABLE item (id int PRIMARY KEY, written timestamptz DEFAULT clock_timestamp())',
	apply_delay => '1 s');
is($pub->sql('SELECT apply_delay FROM replicate.subscriptions'),
	'00:00:01', 'a subscription can be created with a delay');
$sub->sql('ALTER TABLE item ADD arrived timestamptz DEFAULT clock_timestamp()');
for my $id (1 .. 2)
{
	$pub->sql(inserts($id));
	$pub->wait_for('SELECT lag > 0.4 OR pending_transactions = 0 FROM replicate.status');
}
ok($sub->wait_for('SELECT count(*) = 2 FROM item'), 'delayed transactions arrive by themselves');
is($sub->sql("SELECT bool_and(arrived - written >= '1 s') FROM item"), 't', 'none of them early');

done_testing();
