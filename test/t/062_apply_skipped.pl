# Making good what was skipped.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'made_good', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE keyless (n int);
	CREATE TABLE wide (id int PRIMARY KEY, big text);
	ALTER TABLE wide ALTER big SET STORAGE EXTERNAL;
	CREATE TABLE filler (id int PRIMARY KEY, note text);
	INSERT INTO item SELECT g, 'old' FROM generate_series(1, 100) g;
	INSERT INTO wide VALUES (1, repeat('a', 10000));
});

# Commits and skips each script, lets delivery pass them, and returns their LSNs.
sub skipped
{
	my (@scripts) = @_;

	$pub->pause_subscription;
	my @lsns = enqueue($pub, @scripts);
	$pub->call('skip_transaction', 's', $_) for @lsns;
	$pub->call('resume_subscription', 's');
	$pub->sync;
	return @lsns;
}

# Unlike is_mended, allows for repairs of later changes to the skipped rows.
sub is_complete
{
	my ($test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sync;
	return is_deeply([ $sub->contents, $pub->status('state, skipped, last_error, hint') ],
		[ $pub->contents, 'replicating|0||' ], $test_name);
}

my @lsns = skipped(
	"INSERT INTO item VALUES (101), (102), (103); UPDATE item SET note = 'new' WHERE id = 1;
	 DELETE FROM item WHERE id IN (2, 3)", 'UPDATE item SET id = 104 WHERE id = 4');
is($pub->status('state, skipped'), 'replicating|2', 'the status shows open skips');
like($pub->status('last_error'), qr/incomplete/, 'and that the subscriber is incomplete');

$sub->sql("UPDATE item SET note = 'local' WHERE id = 50");
my $untouched = row_versions($sub, 'item WHERE id BETWEEN 5 AND 100');
is(make_good($pub, "'$lsns[0]'"), 'item 3 2 1', 'one of them is made good');
is(row_versions($sub, 'item WHERE id BETWEEN 5 AND 100'), $untouched, 'by its keys alone');
is( $pub->sql(
		'SELECT applied_at >= skipped_at FROM replicate.skipped_transactions ORDER BY lsn DESC'),
	"\nt",
	'the other stays open');
$sub->sql("UPDATE item SET note = 'old' WHERE id = 50");
$pub->sql($pub->status('hint'));
is_complete('the hint makes the rest good');
is(make_good($pub), '', 'a second call has nothing to do');

skipped(
	"INSERT INTO item SELECT g, 'skipped' FROM generate_series(201, 204) g;
	 UPDATE item SET note = 'skipped' WHERE id IN (11, 12); DELETE FROM item WHERE id = 13");
$pub->sql(
	"UPDATE item SET note = 'newer' WHERE id IN (11, 201); DELETE FROM item WHERE id IN (12, 202);
	 UPDATE item SET id = 205 WHERE id = 203; INSERT INTO item VALUES (13, 'newer')");
is(make_good($pub), 'item 1 0 0', 'rows that have changed since need nothing');
is_complete('and newer changes are not undone');

for my $case (
	[ 'a truncation', 'TRUNCATE item; INSERT INTO item SELECT generate_series(1, 99)' ],
	[ 'a table without a key', 'INSERT INTO keyless VALUES (1), (1), (NULL)' ],
	[
		'an out-of-line value whose row gets another key',
		"UPDATE wide SET big = repeat('b', 10000)",
		'UPDATE wide SET id = 2'
	],
	[
		'a table that has since lost a column',
		'INSERT INTO wide VALUES (3)',
		'ALTER TABLE wide DROP big'
	])
{
	my ($name, $change, $later) = @$case;

	skipped($change);
	$pub->sql($later) if $later;
	make_good($pub);
	is_complete($name);
}

# The 50th row to be mended waits for the gate.
skipped("UPDATE item SET note = 'batched'");
$sub->sql(
	q{
	CREATE SEQUENCE mended;
	ALTER TABLE item ADD CONSTRAINT gate CHECK (CASE WHEN note = 'batched'
		THEN nextval('public.mended') <> 50 OR pg_advisory_xact_lock(1) IS NOT NULL END)});
my $gate = $sub->session('SELECT pg_advisory_lock(1)');
my $client = $pub->start_sql(make_good_call('batch_size => 10'));
$sub->blocked_pid;
is($sub->sql("SELECT count(*) FROM item WHERE note = 'batched'"), 40, 'it works in batches');
is($pub->sql('SELECT subscription, object, rows_done > 0 FROM replicate.progress'),
	's|public.item|t', 'and shows its progress');
$pub->sql(
	"SELECT pg_cancel_backend(pid) FROM pg_stat_activity
	  WHERE query ~ 'replicate[.]apply_skipped' AND pid <> pg_backend_pid()");
ok(!$client->finish, 'it can be cancelled');
is($pub->status('skipped'), 1, 'which leaves the skip open');

$sub->sql("SELECT setval('mended', 30)");
my ($finish) = in_background($pub, make_good_call('batch_size => 10'));
$sub->wait_for('SELECT last_value = 50 FROM mended');
$pub->sql("UPDATE item SET note = 'meanwhile' WHERE id % 2 = 0; DELETE FROM item WHERE id % 3 = 0");
$gate->quit;
$finish->();
is_complete('changes that are made while it runs are kept');

skipped("UPDATE item SET note = 'resynced'", 'INSERT INTO keyless VALUES (2)');
resync($pub, "condition => 'true'");
is($pub->status('skipped'), 2, 'a resync with a condition closes no skip');
resync($pub, "'{item}'");
is($pub->status('skipped'), 1, 'one of a whole table closes those of that table');
resync($pub);
is_complete('and a full one closes all');

skipped("UPDATE item SET note = 'kept out'");
$sub->sql('DELETE FROM keyless');
$pub->sql("SELECT replicate.alter_subscription('s', validate_every => '1 s', auto_resync => true)");
$sub->wait_for('SELECT count(*) > 0 FROM keyless');
$pub->wait_for(
	"SELECT count(*) >= 2 FROM replicate.validations WHERE table_name = 'public.item'
                   AND different > 0");
is($sub->sql("SELECT count(*) FROM item WHERE note = 'kept out'"),
	0, 'auto_resync leaves a table with an open skip alone');
$pub->sql("SELECT replicate.alter_subscription('s', validate_every => '0', auto_resync => false)");
make_good($pub);
is_complete('making it good also clears the drift that was found');

my ($lsn) = skipped("INSERT INTO item VALUES (300); DELETE FROM item WHERE id = 1");
$pub->sql('ALTER SYSTEM SET replicate.queue_history_size = 0; SELECT pg_reload_conf()');
my $refusal = wait_until(
	'the queue to drop the transaction',
	sub {
		$pub->sql('TRUNCATE filler;' . bulk_load('filler'));
		$pub->sync;
		$pub->error("SELECT count(*) FROM replicate.browse_commands('$lsn')");
	});
like($refusal, qr/ERROR: .*\Q$lsn\E/, 'an open skip does not keep its transaction in the queue');
is(make_good($pub, "'$lsn'"), 'item 1 1 0', 'it is made good all the same');
is_complete('both sides are equal');

done_testing();
