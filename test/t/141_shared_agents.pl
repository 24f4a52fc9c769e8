# What happens to one agent of a pool leaves the others alone.
use strict;
use warnings FATAL => 'all';

use Replicate::Sites;
use Replicate::Test;
use Test::More;

my $publisher =
  start_publisher('publisher', 'max_worker_processes = 8', 'replicate.max_subscriptions = 4');
my $subscriber = start_subscriber();
my ($pub) = database_pair($publisher, $subscriber, 'shared');

$pub->publish;
my %sites = add_sites($pub, $subscriber, qw(a b));
sync_all($pub);
is($pub->sql(agent_processes()), 'subscription a, subscription b', 'two have a process each');

%sites = (%sites, add_sites($pub, $subscriber, qw(c d)));
ok(wait_until_shared($pub, 4), 'more move into one, which leaves slots free');
sync_all($pub);

fails_with(
	$pub,
	$pub->subscribe_call(Replicate::Database->new($subscriber, 'shared')),
	qr/room for only 4 subscriptions/,
	qr/replicate.max_subscriptions/,
	'one past the limit is refused');
my ($other, $other_sub) = database_pair($publisher, $subscriber, 'other');
is($other->sql('SELECT replicate.agents_elsewhere()'), 4, 'other databases count against it');


sub all_converge
{
	my ($test_name, %conflicts) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	converges($pub, $sites{$_}, "$test_name: $_", subscription => $_, conflicts => $conflicts{$_})
	  for sort keys %sites;
	return;
}

# The session of the neighbour lasts as long as its agent does.
my $sessions = "SELECT pid FROM pg_stat_activity
                 WHERE application_name = 'replicate' AND datname = current_database()
                 ORDER BY backend_start LIMIT 1";
my $neighbour = $sites{d}->sql($sessions);

$pub->call('pause_subscription', 'a');
ok($sites{a}->wait_for($sessions, ''), 'a paused subscription closes its connection');
$pub->sql("INSERT INTO item VALUES (4, 'to be skipped')");
sync_all($pub, "subscription <> 'a'");
$pub->call('resume_subscription', 'a');
all_converge('pause and resume');

# The skip ends an agent that waits for a lock, and keeps the next from starting.
my $lock = $sites{a}->session('BEGIN; LOCK TABLE item');
$pub->sql('DELETE FROM item WHERE id = 4');
$sites{a}->blocked_pid;
my $lsn = $pub->sql("SELECT lsn FROM replicate.pending_transactions('a')");
my $skip = $pub->session("BEGIN; SELECT replicate.skip_transaction('a', '$lsn')");
$pub->sql("INSERT INTO item VALUES (5, 'during the skip')");
is(sync_all($pub, "subscription <> 'a'"), 3, 'the others go on while a skip is uncommitted');
$skip->query_safe('COMMIT');
$_->quit for $skip, $lock;
sync_all($pub);
is($sites{a}->sql('SELECT array_agg(id ORDER BY id) FROM item'), '{1,2,3,4,5}', 'it is skipped');
is($pub->sql("SELECT extra FROM replicate.validate('a')"), 1, 'validation finds the row');
$pub->sql("SELECT replicate.apply_skipped('a', '$lsn')");
is($pub->sql("SELECT extra FROM replicate.validate('a')"), 0, 'and then no longer');

# One conflict is repaired, and two stop their subscriptions, each at its own row.
$pub->call('alter_subscription', $_, 'stop') for qw(b c);
$sites{$_}->sql('DELETE FROM item WHERE id = 1') for qw(a b);
$sites{c}->sql('DELETE FROM item WHERE id = 2');
$pub->sql(
	"UPDATE item SET note = 'changed' WHERE id = 1; UPDATE item SET note = 'too' WHERE id = 2");
ok( $pub->wait_for(
		"SELECT string_agg(concat_ws(' ', state, error_key::jsonb ->> 'id'), ', ' ORDER BY subscription)
		   FROM replicate.status", 'replicating, stopped 1, stopped 2, replicating'),
	'conflicts stop only their own subscriptions');
ok($publisher->wait_for_log(qr/CONTEXT:  agent of subscription "c"/), 'the log names them');
$pub->sql(
	"SELECT replicate.alter_subscription(s, 'repair'), replicate.resume_subscription(s)
	   FROM unnest('{b,c}'::text[]) s");
sync_all($pub);
is_deeply([ map { $sites{$_}->contents } qw(a b c d) ], [ ($pub->contents) x 4 ], 'all are mended');
my %conflicts = map {
	$_ => $pub->sql(
		"SELECT string_agg(kind, ' ' ORDER BY id) FROM replicate.conflicts WHERE subscription = '$_'"
	)
} qw(a b c);

$pub->sql(
	"ALTER TABLE item ADD size int DEFAULT 7;
	 CREATE TABLE bulk (id int PRIMARY KEY, note text);
	 INSERT INTO bulk SELECT g, repeat(md5(g::text), 16) FROM generate_series(1, 15000) g");
all_converge('DDL and a large transaction', %conflicts);

# Each restart gets a stack, memory and a connection.
sub holdings
{
	my $pool =
	  $pub->sql("SELECT min(pid) FROM pg_stat_activity WHERE query LIKE 'subscriptions sharing%'");
	my $offset = -s $publisher->logfile;

	$pub->sql("SELECT pg_log_backend_memory_contexts($pool)");
	$publisher->wait_for_log(qr/Grand total/, $offset);
	return
	  scalar(() = PostgreSQL::Test::Utils::slurp_file($publisher->logfile, $offset) =~
		  /; (?:task|worker|target): /g);
}

sub restart_agent
{
	my ($name) = @_;

	$pub->call($_, $name) for qw(pause_subscription resume_subscription);
	$pub->sql('UPDATE item SET size = size + 1; UPDATE bulk SET note = id WHERE id = 1');
	sync_all($pub);
	return wait_until_shared($pub, 4);
}
restart_agent('a');
my $before = holdings();
restart_agent('a') for 1 .. 5;
cmp_ok(holdings(), '<=', $before, 'restarts leave no memory behind');
ok( $sites{a}->wait_for(
		"SELECT count(*) FROM pg_stat_activity
   WHERE application_name = 'replicate' AND datname = current_database()", 1),
	'and no connection');
is($sites{d}->sql($sessions), $neighbour, 'the neighbour has been left alone throughout');

$pub->sql(
		'SELECT pg_terminate_backend('
	  . $pub->worker_pid('agent')
	  . ', 60000);
	DELETE FROM item WHERE id = 3');
all_converge('a terminated pool is started again', %conflicts);

$pub->sql('DROP EXTENSION replicate');
ok($pub->wait_for_no_trace, 'DROP EXTENSION ends the pool');

done_testing();
