# Setting up a remote distributor for several publishers, and taking it apart.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Distributor;
use Replicate::Test;
use Test::More;

my $publisher =
  start_publisher('publisher', "synchronous_standby_names = '*'", 'synchronous_commit = local');
my $distributor = start_distributor();
my $subscriber = start_subscriber();
my ($north, $north_copy) = database_pair($publisher, $subscriber, 'north');
my ($south, $south_copy) = database_pair($publisher, $subscriber, 'south');
my ($dist, $rival) = map { Replicate::Database->create($distributor, $_) } qw(dist rival);
$_->sql('CREATE EXTENSION replicate') for $dist, $rival;

sub add_call
{
	my ($name, $dsn) = @_;
	return "SELECT replicate.add_publisher('$name', '$dsn')";
}

$north->publish;
$north->subscribe($north_copy);
$north->sync;
$publisher->safe_psql(
	'postgres', "CREATE DATABASE bare; CREATE ROLE clerk LOGIN;
	             CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
$publisher->safe_psql('latin', 'CREATE EXTENSION replicate');
for (
	[
		'a publisher that is down',
		'host=/nowhere',
		'could not connect to the publisher',
		'is running'
	],
	[ 'no extension', $publisher->connstr . ' dbname=bare', 'extension', 'CREATE EXTENSION' ],
	[ 'a lesser role', $south->dsn . ' user=clerk', 'superuser', 'another user' ],
	[ 'another encoding', $publisher->connstr . ' dbname=latin', 'LATIN1', 'its encoding' ],
	[ 'itself', $dist->dsn, 'this database', 'its own' ],
	[ 'a server without logical WAL', $rival->dsn, 'wal_level', 'ALTER SYSTEM' ],
	[ 'a publisher with subscriptions', $north->dsn, 'delivers subscription "s" itself', 'nosync' ])
{
	my ($what, $dsn, $cause, $fix) = @$_;
	fails_with($dist, add_call('x', $dsn), $cause, $fix, "$what is refused");
}

$dist->sql('BEGIN; ' . add_call('south', $south->dsn) . '; ROLLBACK');
is( $south->sql(
		'SELECT distributor FROM replicate.capture_settings;' . $south->slot_query('slot_name')),
	'',
	'a call that is rolled back leaves nothing on the publisher');

# One has delivered by itself so far, and the other publishes nothing yet.
$north->call('drop_subscription', 's');
$dist->sql(add_call('North "1"', $north->dsn . ' password=secret'));
$dist->sql(add_call('south', $south->dsn));
$south->publish;
$dist->subscribe($south_copy, name => 'south', publisher => 'south');
fails_with(
	$dist,
	$dist->subscribe_call($north_copy),
	'several publishers',
	'publisher =>', 'a name that two publishers use is ambiguous');
$dist->subscribe($north_copy, publisher => 'North "1"', init => 'nosync');

$dist->sync($_) for qw(s south);
$north->sql("INSERT INTO item VALUES (4, 'north'); CREATE TABLE fjord (id int PRIMARY KEY)");
$south->sql('INSERT INTO item SELECT g, md5(g::text) FROM generate_series(4, 100000) g');
$dist->sync($_) for qw(s south);
is_deeply(
	[ $north_copy->contents, $south_copy->contents ],
	[ $north->contents, $south->contents ],
	'each subscriber gets the changes of its own publisher');

is( $dist->sql(
		'SELECT publisher, state, queue_size > 1e6 FROM replicate.capture_status ORDER BY 1'),
	"North \"1\"|capturing|f\nsouth|capturing|t",
	'each publisher has a queue on the distributor');
is( $dist->sql('SELECT subscription, publisher FROM replicate.subscriptions ORDER BY 1'),
	"s|North \"1\"\nsouth|south",
	'the views name the publishers');
is( $dist->sql('SELECT publisher, table_name FROM replicate.articles ORDER BY 1, 2'),
	"North \"1\"|public.fjord\nNorth \"1\"|public.item\nsouth|public.item",
	'and list their tables');
unlike(
	$dist->sql(
		'SET ROLE pg_monitor; TABLE replicate.publishers; TABLE replicate.status; TABLE replicate.capture_status'
	),
	qr/secret/,
	'without passwords');

ok( $north->wait_for(
		"SELECT string_agg(backend_type, ', ' ORDER BY backend_type) FROM pg_stat_activity
	  WHERE datname = current_database() AND backend_type LIKE 'replicate %'",
		'replicate log reader, replicate manager'),
	'a publisher only decodes');
is( $north->sql(
		'SELECT state, (SELECT count(*) FROM replicate.queue_0) FROM replicate.capture_status'),
	'capturing|0',
	'and keeps no queue');
is($north->sql('SELECT count(*) FROM pg_stat_replication'),
	'0', 'the distributor cannot count as a synchronous standby');

my $north_dsn = $north->dsn;
fails_with(
	$north,
	$north->subscribe_call($north_copy),
	'has a remote distributor',
	'database dist',
	'subscriptions are not made on the publisher');
fails_with(
	$rival,
	add_call('x', $north_dsn),
	'has a distributor already',
	'drop_distributor', 'a publisher has one distributor');
fails_with(
	$dist,
	add_call('x', $north_dsn),
	'publisher "North "1"" already',
	'replicate.publishers', 'and is added once');
fails_with(
	$dist,
	"SELECT replicate.alter_publisher('south', dsn => '$north_dsn')",
	'another database',
	'standby', 'it cannot be swapped for another');
fails_with(
	$dist,
	"SELECT replicate.switchover('s', '$north_dsn')",
	'remote distributor',
	'nosync', 'roles cannot be switched');
fails_with(
	$north,
	'SELECT replicate.prepare_upgrade()',
	'remote distributor',
	'nosync', 'nor can the slot be dropped under it');

$dist->sql('CREATE ROLE operator; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA replicate TO operator');
for my $call (
	add_call('x', $north_dsn),
	$dist->subscribe_call($south_copy, name => 'x', publisher => 'south'),
	"SELECT replicate.diff('s', 'item')",
	"SELECT replicate.ask_publisher(1, 'TABLE item')",
	"SELECT replicate.inspect_publisher('$north_dsn', 'TABLE item')")
{
	my ($function) = $call =~ /replicate\.(\w+)/;
	like(
		$dist->error("SET ROLE operator; $call"),
		qr/permission denied/,
		"$function does not lend the link's rights");
}

$dist->call('drop_subscription', 'south');
$dist->sql("BEGIN; SELECT replicate.drop_publisher('south'); ROLLBACK");
$dist->subscribe($south_copy, name => 'south', publisher => 'south', init => 'nosync');
$dist->sync('south');
$south->call('drop_publication', 'p');
ok( $dist->wait_for(
		"SELECT state || last_error ~ '^stopped.*has been dropped' FROM replicate.status WHERE subscription = 'south'"
	),
	'a subscription stops when its publication is dropped');
fails_with(
	$dist,
	"SELECT replicate.drop_publisher('south')",
	'has subscriptions',
	'drop_subscription', 'a publisher is dropped last');
$dist->call('drop_subscription', 'south');
$dist->call('drop_publisher', 'south');
ok($south->wait_for_no_trace, 'that releases its slot');
is( $dist->sql(
		"SELECT count(*) FROM pg_tables WHERE schemaname = 'replicate' AND tablename ~ '^queue_\\d'"
	),
	'16',
	'and drops its queue');

$distributor->stop;
ok( $north->wait_for(
		"SELECT last_error ~ 'not connected' AND hint ~ 'drop_distributor' FROM replicate.capture_status"
	),
	'a publisher says that its distributor is away');
$north->call('drop_distributor');
$north->sql('DELETE FROM item WHERE id = 1');
$north->subscribe($north_copy, init => 'nosync');
$north->sync;
is_deeply($north_copy->contents, $north->contents, 'and can do without one that is gone');
$distributor->start;
ok($dist->wait_for("SELECT last_error ~ 'delivers subscription' FROM replicate.capture_status"),
	'which is refused if it returns');

done_testing();
