# Neither validate nor resync is misled by what hides rows from a snapshot.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher =
  start_publisher('publisher', "synchronous_standby_names = 'absent'",
	'synchronous_commit = local');
my $fill = 'INSERT INTO item SELECT g, 0 FROM generate_series(1, 1000) g';
my ($pub, $sub) = replicated_pair($publisher, start_subscriber(), 'misleading',
	"CREATE TABLE item (id int PRIMARY KEY, n int); $fill");

my %calls = (validate => drift_call(), resync => resync_call());

# Both leave the rows as they were, but an older snapshot sees none.
my %upheavals = (
	'a TRUNCATE' => "TRUNCATE item; $fill",
	'a rewrite' => 'ALTER TABLE item ALTER n TYPE int USING n + 0');

for my $call (sort keys %calls)
{
	for my $upheaval (sort keys %upheavals)
	{
		for my $side ([ publisher => $pub ], [ subscriber => $sub ])
		{
			my ($name, $db) = @$side;
			my $session = $db->session("BEGIN; $upheavals{$upheaval}");
			my ($finish) = in_background($pub, $calls{$call});

			$db->blocked_pid;
			$session->query_safe('COMMIT');
			$session->quit;
			is($finish->(), '', "$call after $upheaval that began first on the $name");
		}

		my $lock = $sub->session('BEGIN; LOCK item');
		my ($finish) = in_background($pub, $calls{$call});
		$sub->blocked_pid;
		my $client = $pub->start_sql($upheavals{$upheaval});
		wait_until(
			"$upheaval to wait or end",
			sub {
				$client->reap_nb;
				!$client->pumpable || $pub->sql('SELECT 1 FROM pg_locks WHERE NOT granted');
			});
		$lock->quit;
		is($finish->(), '', "$call before $upheaval");
		ok($client->finish, 'which succeeds');
	}

	my $old = $pub->session(
		'SET client_min_messages = warning; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
	$pub->sql($upheavals{'a TRUNCATE'});
	is($old->query_safe($calls{$call}), '', "$call in a transaction that is older than a TRUNCATE");
	$old->quit;
}
is_mended($pub, $sub, 'the subscriber still has its rows');

my $script = $publisher->basedir . '/upheavals.sql';
append_to_file($script, join '', map { "BEGIN; $_; COMMIT;\n" } @upheavals{ sort keys %upheavals });
my $load = $pub->start_pgbench('-f', $script, '--client=1', '--rate=30');
is($pub->sql("$calls{$_};" x 20) =~ s/\n//gr, '', "$_ amid many of both") for sort keys %calls;
$load->reap_nb;
ok($load->pumpable, 'none of which fails');
$pub->stop_pgbench($load);

# The first commit is in the WAL but not visible; the second follows it and is.
for my $call (sort keys %calls)
{
	$pub->sync;
	$sub->sql('UPDATE item SET n = n - 1 WHERE id = 1');
	my $waiting = $pub->start_sql('SET synchronous_commit = on',
		'UPDATE item SET id = id + 1000 WHERE id = (SELECT max(id) FROM item)');
	$pub->wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
	$pub->sql('UPDATE item SET n = n + 1 WHERE id = 2');

	my ($finish, $pid) = in_background($pub, $calls{$call});
	$pub->wait_for(
		"SELECT query ~ 'replicate' AND wait_event_type IN ('Extension', 'Client')
		   FROM pg_stat_activity WHERE pid = $pid");
	$pub->sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
	$waiting->finish;
	is($finish->(), 'item 0 0 1', "$call beside a commit that waits for a synchronous standby");
}
resync($pub, "condition => 'id = 1'");
is_mended($pub, $sub, 'each of those commits arrives once');

done_testing();
