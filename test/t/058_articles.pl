# Adding tables to a running publication, and taking them out.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

sub table
{
	my ($name) = @_;
	return "CREATE TABLE $name (id int PRIMARY KEY, n int);";
}

sub filled_table
{
	my ($name) = @_;
	return table($name) . "INSERT INTO $name SELECT g, 0 FROM generate_series(1, 1000) g;";
}

my ($pub, $sub) = database_pair($publisher, $subscriber, 'articles', filled_table('item'));
$pub->call('create_publication', 'p', '{item}');
$pub->subscribe($sub);
$pub->sync;

my @sound = ($sub, 'item WHERE id > 1');
my $versions = row_versions(@sound);

$pub->sql(filled_table('created') . 'CREATE INDEX ON created (n)');
$pub->sql("BEGIN; SELECT replicate.add_article('p', 'created'); ROLLBACK");
$pub->sync;
is($sub->sql("SELECT to_regclass('created')"), '', 'a rolled-back call adds nothing');
$pub->call('add_article', 'p', 'created');
$pub->sql('UPDATE created SET n = 1 WHERE id = 1');
converges($pub, $sub, 'an added table is created and copied');
is($sub->sql("SELECT count(*) FROM pg_indexes WHERE tablename = 'created'"), 2, 'with its indexes');

sub others_flow
{
	my ($test_name) = @_;
	my $n = $pub->sql('UPDATE item SET n = n + 1 WHERE id = 1 RETURNING n');
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return ok($sub->wait_for('SELECT n FROM item WHERE id = 1', $n), $test_name);
}

for my $case (
	[ held => 'a wait', sub { } ],
	[
		ended => 'the end of its loader',
		sub { $pub->sql('SELECT pg_terminate_backend(' . $pub->worker_pid('loader') . ', 60000)') }
	],
	[ crashed => 'a crash of the publisher', sub { crash($publisher) } ])
{
	my ($name, $fault, $cause_fault) = @$case;

	$pub->sql(filled_table($name));
	$sub->sql(table($name));
	my $lock = $sub->session("BEGIN; LOCK $name IN SHARE MODE");
	$pub->call('add_article', 'p', $name);
	$sub->blocked_pid;
	$pub->sql("UPDATE $name SET n = n + 1; DELETE FROM $name WHERE id = 1");
	$cause_fault->();
	$pub->sql("INSERT INTO $name VALUES (0, 0)");

	others_flow("other tables flow despite $fault");
	like($pub->error("SELECT replicate.wait_for_sync('s', '100 ms')"),
		qr/timed out/, 'wait_for_sync waits for the new one');
	$lock->quit;
	converges($pub, $sub, 'which arrives with each change once');
}

$pub->sql(filled_table('occupied'));
$sub->sql(filled_table('occupied') . 'UPDATE occupied SET id = -1 WHERE id = 1');
my $sound_rows = row_versions($sub, 'occupied WHERE id > 1');
$pub->sql("SELECT replicate.add_article('p', 'occupied', init => 'nosync')");
is_mended($pub, $sub, 'with nosync, the rows that are there are mended');
is(row_versions($sub, 'occupied WHERE id > 1'), $sound_rows, 'by difference');

$pub->call('drop_article', 'p', 'created');
$pub->sql('DELETE FROM created');
others_flow('other tables flow after drop_article');
is($sub->sql('SELECT count(*) FROM created'), 1000, 'the dropped one stays as it was');
$pub->sql("SELECT replicate.add_article('p', 'created', init => 'nosync')");
is_mended($pub, $sub, 'and can be added again');

is(row_versions(@sound), $versions, 'all the while, the first table was left alone');

done_testing();
