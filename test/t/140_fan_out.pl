# 120 subscriptions on a server with the default number of worker slots.
use strict;
use warnings FATAL => 'all';

use Replicate::Link;
use Replicate::Sites;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'max_worker_processes = 8', 'shared_buffers = 32MB');
my $subscriber = start_subscriber('subscriber', 'max_connections = 200', 'shared_buffers = 64MB');
my $pub = Replicate::Database->create($publisher, 'wide');

# Each of 13 publications takes the table to a name of its own, in each of 9 databases. The table has
# no key, so a row that came twice would stay.
my @publications = map { "p$_" } 1 .. 13;
my @databases = map { Replicate::Database->create($subscriber, "site$_") } 1 .. 9;
my %faulty = map { $_ => Replicate::Database->create($subscriber, $_) } qw(locked dead silent);
my %links = map { $_ => Replicate::Link->new($subscriber) } qw(dead silent);
my $healthy = "subscription LIKE 'site%'";

$pub->sql(
	"CREATE EXTENSION replicate;
	 CREATE TABLE event (id serial, note text);
	 INSERT INTO event (note) VALUES ('first');"
	  . join '',
	map {
		"SELECT replicate.create_publication('$_', '{}'), replicate.add_article('$_', 'event', target => '$_');"
	} @publications);

my @calls = map {
	$pub->subscribe_call(
		$links{$_} ? $links{$_}->dsn($faulty{$_}) : $faulty{$_},
		name => $_,
		publication => 'p1')
} sort keys %faulty;
for my $db (@databases)
{
	push @calls,
	  map { $pub->subscribe_call($db, name => "$db->{name}_$_", publication => $_) } @publications;
}
$pub->sql(join ';', 'BEGIN', @calls, 'COMMIT');

my $digest = 'SELECT count(*), sum(hashtext(id || note)) FROM';

# Tests that each of the databases' tables has the publisher's rows.
sub all_equal
{
	my ($test_name, @others) = @_;
	my $all_tables = join ';', map { "$digest $_" } @publications;
	my @seen = (
		(map { split /\n/, $_->sql($all_tables) } @databases),
		map { $_->sql("$digest p1") } @others);
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return is_deeply(\@seen, [ ($pub->sql("$digest event")) x (117 + @others) ], $test_name);
}

# The first copies take turns.
ok( $pub->wait_for(
		"SELECT count(*) > 0 FROM replicate.status WHERE waiting_for = 'its turn for a background worker'"
	),
	'status says who waits for a slot');
my %states;
for my $done (1 .. 12)
{
	wait_until(
		'first copies',
		sub {
			my @now = split /\n/, $pub->sql('SELECT state FROM replicate.status');
			$states{$_} = 1 for @now;
			return 10 * $done <= grep { $_ eq 'replicating' } @now;
		});
}
is(join(' ', sort keys %states), 'initializing replicating', 'none looks faulty while it waits');
ok(wait_until_shared($pub, 120), 'then they all share one process');
is(sync_all($pub), 120, 'and are in sync');
all_equal('with their first copies', values %faulty);
is($pub->sql('SELECT item FROM replicate.check_setup() WHERE NOT ok'), '',
	'check_setup is content');

# Three subscribers fail under load.
my $pool = $pub->worker_pid('agent');
my $script = PostgreSQL::Test::Utils::tempdir() . '/load.sql';
PostgreSQL::Test::Utils::append_to_file($script,
	'INSERT INTO event (note) SELECT md5(g::text) FROM generate_series(1, 3) g');
my $load = $pub->start_pgbench('-f', $script, '-R', 100);

my $lock = $faulty{locked}->session('BEGIN; LOCK TABLE p1');
$links{dead}->cut;
$links{silent}->silence(after => 1000);
$links{silent}->wait_for_fault;
ok( $pub->wait_for(
		"SELECT string_agg(substring(waiting_for FROM 'lock|network'), ' ' ORDER BY subscription)
		   FROM replicate.status WHERE NOT $healthy", 'network lock network'),
	'status says what each of the three waits for');

my $goal = $pub->sql('SELECT count(*) + 300 FROM event');
ok($databases[-1]->wait_for("SELECT count(*) >= $goal FROM p13"), 'delivery goes on under load');
$pub->stop_pgbench($load);
is(sync_all($pub, $healthy), 117, 'the others catch up while the three are held up');
all_equal('with each row once');
is( $pub->sql(
		"SELECT DISTINCT state, pending_transactions, last_error FROM replicate.status WHERE $healthy"
	),
	'replicating|0|',
	'and look healthy');

$lock->quit;
$_->restore for values %links;
sync_all($pub);
all_equal('the three catch up afterwards', values %faulty);
is($pub->sql("SELECT count(*) FROM pg_stat_activity WHERE pid = $pool"),
	1, 'in the process that they had');

# A crash of the publisher, with transactions on their way.
$load = $pub->start_pgbench('-f', $script, '-R', 100);
$goal = $pub->sql('SELECT count(*) + 30 FROM event');
$databases[0]->wait_for("SELECT count(*) >= $goal FROM p1");
crash($publisher);
$load->kill_kill;
sync_all($pub);
all_equal('each row arrives once across a crash', values %faulty);
is($pub->sql('SELECT count(*) FROM replicate.conflicts'), 0, 'nothing has had to be repaired');

$pub->sql('SELECT replicate.drop_subscription(subscription) FROM replicate.status');
$_->wait_for('SELECT count(*) = 0 FROM replicate.subscriber_positions') for @databases;
ok( $databases[0]
	  ->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'replicate'"),
	'dropping them all leaves no position or connection');
ok($pub->wait_for(agent_processes(), ''), 'and no process');

done_testing();
