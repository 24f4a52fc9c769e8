# Work that needs a process of its own takes turns in the free worker slots. Here there is one.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Sites;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'max_worker_processes = 7');
my $subscriber = start_subscriber('subscriber', 'max_connections = 40');
my @names = map { "site$_" } 1 .. 6;
my ($pub) = database_pair(
	$publisher, $subscriber, 'lending', "
	CREATE TABLE customer (id int PRIMARY KEY, site text);
	CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customer);
	CREATE TABLE item (id int PRIMARY KEY);
	INSERT INTO customer SELECT g, 'site' || g % 7 FROM generate_series(1, 21) g;
	INSERT INTO orders (customer) SELECT 1 + g % 21 FROM generate_series(1, 100) g;
	INSERT INTO item VALUES (1), (2)");

$pub->publish(tables => '{}');
add_article($pub, 'customer', row_filter => "site = replicate.parameter('site')");
add_article($pub, 'orders', join_filter => 'customer');

my $change = "UPDATE customer SET site = 'site' || (right(site, 1)::int + 1) % 7;
              INSERT INTO orders (customer) SELECT id FROM customer";
my %sites;

sub have_their_rows
{
	my ($test_name, @these) = @_;
	my $orders = 'SELECT array_agg(o.id ORDER BY o.id) FROM orders o';
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->sync($_) for @these;
	return is_deeply(
		[ map { $sites{$_}->sql($orders) } @these ],
		[
			map { $pub->sql("$orders JOIN customer c ON c.id = customer WHERE site = '$_'") }
			  @these
		],
		$test_name);
}

sub status_query
{
	my ($name, $columns) = @_;
	return "SELECT $columns FROM replicate.status WHERE subscription = '$name'";
}

# The first copy of site0 takes the slot, and waits for a table that is being created there.
$sites{site0} = Replicate::Database->create($subscriber, 'site0');
my $lock = $sites{site0}->session('BEGIN; CREATE TABLE customer ()');
$pub->subscribe($sites{site0}, name => 'site0', parameters => '{"site": "site0"}');
$sites{site0}->blocked_pid;
%sites = (%sites, add_sites($pub, $subscriber, @names));
have_their_rows('a first copy that is stuck gives way to the others', @names);
$lock->quit;
have_their_rows('and is made when it can be', 'site0');

wait_until_shared($pub, 7);
$pub->sql($change) for 1 .. 5;
have_their_rows('agents with join filters and parameters share a process', 'site0', @names);

# A round of join filters waits for the subscriber in a transaction, which no other agent can share.
$lock = $sites{site0}->session('BEGIN; LOCK TABLE orders');
$pub->sql($change);
ok($pub->wait_for(agent_processes() . " AND query = 'subscription site0'", 'subscription site0'),
	'one that is locked out moves to a process of its own');
$pub->sql($change);
have_their_rows('and the others go on', @names);
ok( $pub->wait_for(
		status_query('site0', "state, last_error, waiting_for ~ 'a lock on public.orders'"),
		'replicating||t'),
	'which is no error');

# Loaders and validators need the slot that it has.
add_article($pub, 'item');
$pub->sync($_) for @names;
is(join('', map { $sites{$_}->sql('SELECT count(*) FROM item') } @names),
	'222222', 'loaders take turns');

$sites{$_}->sql('DELETE FROM item WHERE id = 1') for @names;
$pub->sql(
	"SELECT replicate.alter_subscription(subscription, validate_every => '1 s', auto_resync => true)
	   FROM replicate.status");
ok($sites{$_}->wait_for('SELECT count(*) FROM item', 2), "a validator gets to $_") for @names;
$pub->sql(
	"SELECT replicate.alter_subscription(subscription, validate_every => '0') FROM replicate.status"
);

$lock->quit;
have_their_rows('the one that was locked out catches up', 'site0');
ok(wait_until_shared($pub, 7), 'and returns to the pool');

done_testing();
