# A large transaction in a backlog is applied while it is still being decoded. That must change
# nothing, whether or not it turns out to be the next to commit.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', "synchronous_standby_names = 'absent'",
	'synchronous_commit = local');
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'early');

sub bulk
{
	my ($first) = @_;
	return "INSERT INTO item SELECT g, repeat(md5(g::text), 10)
	          FROM generate_series($first, $first + 39999) g;";
}

# Commits a script after a small transaction that capture must wait for, since its commit is not
# visible. Returns, once the script is being applied early, the function that ends the wait.
sub commit_behind_invisible
{
	my ($script, $small) = @_;

	$pub->pause_capture;
	my $large = $pub->session("BEGIN; $script");
	my $waiter = $pub->start_sql('SET synchronous_commit = on', $small);
	$pub->wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
	$large->query_safe('COMMIT');
	$large->quit;
	$pub->call('resume_capture');
	$sub->wait_for(
		"SELECT count(*) = 1 FROM pg_locks
		  WHERE relation = 'item'::regclass AND mode = 'RowExclusiveLock'");
	return sub {
		$pub->sql(
			"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
		$waiter->finish;
	};
}

$pub->backlog(bulk(100_000) . "UPDATE item SET note = 'after' WHERE id = 100000;");
converges($pub, $sub, 'a large transaction that commits next arrives whole');

my $release = commit_behind_invisible(bulk(200_000), "INSERT INTO item VALUES (4, 'first')");
is($sub->sql('SELECT count(*) FROM item WHERE id >= 200000'), 0, 'early rows do not show');
$release->();
converges($pub, $sub, 'it is taken back when another transaction commits first');

$release = commit_behind_invisible(bulk(300_000), 'DELETE FROM item WHERE id = 4');
$pub->sql('SELECT pg_terminate_backend(' . $pub->worker_pid('log reader') . ', 60000)');
$release->();
converges($pub, $sub, 'and when capture starts over');

$pub->backlog('BEGIN; SAVEPOINT a;' . bulk(400_000) . 'ROLLBACK TO a;' . bulk(500_000) . 'COMMIT');
converges($pub, $sub, 'and when it has undone a savepoint');

$sub->sql("INSERT INTO item VALUES (600010, 'local')");
$pub->backlog(bulk(600_000));
converges($pub, $sub, 'a conflict in it is repaired once', conflicts => 'insert_exists');

done_testing();
