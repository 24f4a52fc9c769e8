# A publisher that is not set up says what is wrong and how to fix it.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = database_pair($publisher, $subscriber, 'settings');

my $faults = 'SELECT item, fix FROM replicate.check_setup() WHERE NOT ok';
is($pub->sql($faults), '', 'check_setup finds no fault in a good publisher');

for my $fault (
	[ wal_level => 'replica' ],
	[ shared_preload_libraries => "''" ],
	[ max_replication_slots => 0 ],
	[ max_worker_processes => 2 ])
{
	my ($setting, $value) = @$fault;

	$publisher->append_conf('postgresql.auto.conf', "$setting = $value");
	$publisher->restart;

	like($pub->sql($faults), qr/\|.*$setting/, "check_setup has a fix for $setting");
	fails_with($pub, "SELECT replicate.create_publication('p')",
		qr/\S/, qr/$setting/, "create_publication names $setting");
	is($pub->sql('SELECT count(*) FROM replicate.publications'), 0, 'nothing is half made');

	$pub->sql('ALTER SYSTEM RESET ALL');
}

# Every slot is taken.
$publisher->restart;
$pub->sql(
	"SELECT pg_create_physical_replication_slot('taken_' || g)
	   FROM generate_series(1, current_setting('max_replication_slots')::int) g");
fails_with($pub, "SELECT replicate.create_publication('p')",
	qr/slot/, qr/max_replication_slots/, 'create_publication needs a free slot');
$pub->sql('SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots');

# Two launchers, the server's and ours, three workers for the database and one agent.
$pub->sql('ALTER SYSTEM SET max_worker_processes = 6');
$publisher->restart;
$pub->publish;
$pub->subscribe($sub);
$pub->sync;
my $second = Replicate::Database->create($subscriber, 'second');
fails_with($pub, $pub->subscribe_call($second, name => 'second'),
	qr/worker/, qr/max_worker_processes/, 'create_subscription needs a free worker');

# Settings that go bad under a working subscription.
for my $fault ([ max_worker_processes => 3 ], [ shared_preload_libraries => "''" ])
{
	my ($setting, $value) = @$fault;

	$publisher->append_conf('postgresql.auto.conf', "$setting = $value");
	$publisher->restart;
	$pub->sql("UPDATE item SET note = '$setting'");
	ok($pub->wait_for("SELECT state <> 'replicating' AND hint ~ '$setting' FROM replicate.status"),
		"status points to $setting");

	$pub->sql('ALTER SYSTEM RESET ALL');
	$publisher->restart;
	converges($pub, $sub, "nothing is lost while $setting is wrong");
}

done_testing();
