# Others that draw on the worker slots, and the limit on subscriptions.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Sites;
use Replicate::Test;
use Test::More;

# There is room for two databases with an agent each, and one slot to lend.
my $publisher =
  start_publisher('publisher', 'max_worker_processes = 11', 'replicate.max_subscriptions = 3');
my $subscriber = start_subscriber();
my $standby = start_publisher('standby');
my ($pub) = database_pair($publisher, $subscriber, 'crowded');

$pub->publish(tables => '{item}');
my %sites = add_sites($pub, $subscriber, qw(a b c));
sync_all($pub);
is( $pub->sql(agent_processes()),
	'subscription a, subscription b, subscription c',
	'with slots to spare, each agent has a process');

# A parallel query takes all that the three do not hold at the moment.
$pub->call('pause_subscription', $_) for qw(b c);
$pub->wait_for(agent_processes(), 'subscription a');
$pub->sql('CREATE TABLE nap WITH (parallel_workers = 5) AS SELECT generate_series(1, 10000)');
my $query = $pub->start_sql(
	'SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET max_parallel_workers_per_gather = 5',
	'SELECT count(pg_sleep(3600)::text) FROM nap');
my $parallel = "FROM pg_stat_activity WHERE backend_type = 'parallel worker'";
$pub->wait_for("SELECT count(*) > 3 $parallel");
$pub->call('resume_subscription', $_) for qw(b c);
$pub->sql("INSERT INTO item VALUES (4, 'beside a parallel query')");
ok(wait_until_shared($pub, 3), 'agents share when other workers have the slots');
is(sync_all($pub), 3, 'and deliver');
$pub->sql("SELECT pg_cancel_backend(min(leader_pid)) $parallel");
$query->finish;

# A subscription that is paused leaves room for one of another database.
$pub->call('pause_subscription', $_) for qw(a b c);
$pub->wait_for(agent_processes(), '');
my ($other, $other_sub) = replicated_pair($publisher, $standby, 'other');
$pub->call('resume_subscription', $_) for qw(a b);
sync_all($pub, "subscription <> 'c'");
$pub->call('resume_subscription', 'c');
ok( $pub->wait_for(
		"SELECT subscription FROM replicate.status
		  WHERE state = 'retrying' AND hint ~ 'replicate.max_subscriptions'", 'c'),
	'status names the subscription that is over the limit');
$pub->call('drop_subscription', 'b');
$pub->sql('DROP TABLE nap');
converges($pub, $sites{c}, 'it runs once there is room', subscription => 'c');

# The loader of c takes the last slot, and waits for a table that is being created there.
$pub->call('drop_subscription', 'a');
$pub->sql('CREATE TABLE late (id int PRIMARY KEY)');
my $lock = $sites{c}->session('BEGIN; CREATE TABLE late ()');
add_article($pub, 'late');
$sites{c}->blocked_pid;
$other_sub->sql('CREATE EXTENSION replicate');
$other->call('switchover', 's', $other->dsn);
$other_sub->sql("INSERT INTO item VALUES (4, 'after the switchover')");
converges($other_sub, $other, 'a switchover gets the slot of a loader that is stuck');
$lock->quit;
converges($pub, $sites{c}, 'which finishes afterwards', subscription => 'c');

done_testing();
