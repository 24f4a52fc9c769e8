# We never wait for a table while we hold another, so a user's TRUNCATE cannot die in a deadlock.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my ($pub, $sub) = database_pair(
	start_publisher(), start_subscriber(), 'locks', q{
	CREATE TABLE whole (k int PRIMARY KEY) PARTITION BY RANGE (k);
	CREATE TABLE part PARTITION OF whole DEFAULT;
	CREATE TABLE parent (k int PRIMARY KEY);
	CREATE TABLE child (k int PRIMARY KEY);
	INSERT INTO whole SELECT generate_series(1, 9);
});

# Takes the locks of a TRUNCATE of FIRST and SECOND, and in between starts STATEMENTS.
sub gives_way
{
	my ($test_name, $first, $second, @statements) = @_;
	my $user = $pub->session("BEGIN; LOCK ONLY $first");
	my $call = $pub->start_sql(@statements);
	my $pid = $pub->blocked_pid;

	is( $pub->sql("SELECT mode FROM pg_locks WHERE pid = $pid AND relation = '$second'::regclass"),
		'', "$test_name waits without a lock");
	$user->quit;
	return ok($call->finish, "$test_name goes on");
}

$pub->call('create_publication', 'p', '{}');
add_article($pub, 'whole', row_filter => 'k < 5');
gives_way(
	'create_subscription', 'whole', 'part', join ';',
	$pub->subscribe_call($sub),
	"SELECT replicate.pause_subscription('s')");
gives_way(
	'the first copy',
	'whole', 'part', "SELECT replicate.resume_subscription('s')",
	$pub->sync_call);

$sub->sql('DELETE FROM whole WHERE k = 1');
my $user = $pub->session('BEGIN; LOCK ONLY whole');
is(drift($pub), 'part 1 0 0', 'validation of a partition does not need its parent');
is(resync($pub), 'part 1 0 0', 'nor does a resync');
$user->quit;

# The agent is held on the subscriber when it has read the schema.
$sub->sql(
	q{CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
	      AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
	  CREATE TRIGGER hold BEFORE INSERT ON replicate.subscriber_tables FOR EACH ROW EXECUTE FUNCTION hold();
	  ALTER TABLE replicate.subscriber_tables ENABLE ALWAYS TRIGGER hold});
my $holder = $sub->session('SELECT pg_advisory_lock(1)');
$pub->call('reinitialize', 's');
$sub->blocked_pid;
$user = $pub->session('BEGIN; LOCK ONLY whole');
$holder->quit;
is($pub->error($pub->sync_call), '', 'starting over does not come back to the parent');
$user->quit;

add_article($pub, 'parent', row_filter => 'k < 5');
add_article($pub, 'child', join_filter => 'child.k = parent.k');
$pub->sync;
gives_way('validation under a join filter', 'parent', 'child', drift_call("tables => '{child}'"));

done_testing();
