# What is done to save round trips: commits that are not waited for, and tables described together.
use strict;
use warnings FATAL => 'all';

use Replicate::Link;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my $link = Replicate::Link->new($subscriber);
$link->lengthen(3);

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'far',
	'CREATE TABLE journal (n int, note text);' . join '',
	map { "CREATE TABLE t$_ (id int PRIMARY KEY);" } 1 .. 20);
$pub->publish;
$pub->subscribe($link->dsn($sub));
$pub->sync;

# Has a fresh agent find all of a script's transactions queued.
sub queue_up
{
	my ($script) = @_;

	$pub->pause_subscription;
	$pub->backlog($script);
	$pub->wait_for(
		"SELECT captured_lsn >= '${\ $pub->sql('SELECT pg_current_wal_lsn()')}' FROM replicate.capture_status"
	);
	return $pub->call('resume_subscription', 's');
}

sub into_each_table
{
	my ($id) = @_;
	return join '', map { "INSERT INTO t$_ VALUES ($id);" } 1 .. 20;
}

# More than one batch, in which a doubled row would show.
my $filler =
  'INSERT INTO journal SELECT g, repeat(md5(g::text), 300) FROM generate_series(1, 100) g;' x 12;

queue_up(into_each_table(1));
converges($pub, $sub, 'many tables that are new to the session');
is( $sub->sql(
		'SELECT count(DISTINCT xmin::text) FROM ('
		  . join(' UNION ALL ', map { "SELECT xmin FROM t$_" } 1 .. 20) . ') t'),
	1,
	'do not each end a batch');

$sub->sql('ALTER TABLE t10 RENAME id TO other');
queue_up(into_each_table(2));
stops_with($pub, qr/table public.t10 has no column id/, 'one that does not fit');
is($sub->sql('SELECT max(id) FROM t9 UNION ALL SELECT max(id) FROM t11'), "2\n1", 'in its turn');
$sub->sql('ALTER TABLE t10 RENAME other TO id');
$pub->call('resume_subscription', 's');
$pub->sync;

$sub->sql(
	q{CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE check_violation; END';
	  CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON t1 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse();
	  ALTER TABLE t1 ENABLE ALWAYS TRIGGER refuse});
my $position = $pub->status('applied_lsn');
queue_up("BEGIN; INSERT INTO t1 VALUES (3); INSERT INTO journal VALUES (0); COMMIT; $filler");
stops_with($pub, qr/could not commit/, 'a commit that fails with the next batch behind it');
is($sub->sql('SELECT count(*) FROM journal') . ' ' . $pub->status('applied_lsn'),
	"0 $position", 'neither counts as delivered');
$sub->sql('DROP TRIGGER refuse ON t1; DELETE FROM t2');
$pub->sql("DELETE FROM t2 WHERE id = 1; DELETE FROM t2 WHERE id = 2; $filler");
$link->cut(after => 15_000_000);
$pub->call('resume_subscription', 's');
$link->wait_for_fault;
$link->restore;
converges(
	$pub, $sub,
	'batches in a row, with a drop and conflicts among them',
	conflicts => 'delete_missing delete_missing');

done_testing();
