# Children that follow their parent's filter.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber() ];
my $schema = "
	CREATE TABLE customer (id int PRIMARY KEY, region text);
	CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customer DEFERRABLE, code int UNIQUE);
	CREATE TABLE line (orders int, n int) PARTITION BY LIST (n);
	CREATE TABLE line_1 PARTITION OF line FOR VALUES IN (1);
	CREATE TABLE line_2 PARTITION OF line DEFAULT;
	INSERT INTO customer VALUES (1, 'north'), (2, 'south'), (3, 'north'), (4, 'south');
	INSERT INTO orders SELECT g, nullif(g % 5, 0), g FROM generate_series(1, 20) g;
	INSERT INTO line SELECT g, n FROM generate_series(1, 21) g, generate_series(1, 2) n;";

sub family
{
	my ($region) = @_;
	my $customers = "customer WHERE region = '$region'";
	my $orders = "orders WHERE customer IN (SELECT id FROM $customers)";

	return (
		customer => $customers,
		orders => $orders,
		line => "line WHERE orders IN (SELECT id FROM $orders)");
}

my $swap = "UPDATE customer SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END";

scenario $servers, 'levels', $schema, sub {
	my ($pub, $sub) = @_;

	add_article($pub, 'customer', row_filter => "region = replicate.parameter('region')");
	add_article($pub, 'orders', join_filter => 'customer');
	add_article($pub, 'line', join_filter => 'line.orders = orders.id');
	$pub->subscribe($sub, parameters => '{"region": "north"}', on_conflict => 'stop');
	delivers($pub, $sub, 'the first copy', family('north'));
	is($sub->sql("SELECT count(*) FROM pg_constraint WHERE contype = 'f'"),
		1, 'has the foreign key');

	for my $case (
		[
			'new rows',
			'INSERT INTO orders VALUES (21, 1), (22, 2); INSERT INTO line VALUES (22, 1), (1, 3)'
		],
		[ 'parents enter and leave', "$swap WHERE id < 3" ],
		[ 'children change parents', 'UPDATE orders SET customer = 5 - customer WHERE id < 10' ],
		[
			'a child leaves before its parent',
			"UPDATE orders SET customer = 3 WHERE customer = 2; $swap WHERE id = 2"
		],
		[
			'a child passes through a parent that enters',
			"$swap WHERE id = 1; UPDATE orders SET customer = 3 WHERE id = 11"
		],
		[
			'a unique value changes hands',
			"UPDATE orders SET code = NULL WHERE id = 13; INSERT INTO customer VALUES (5, 'north');
			 INSERT INTO orders VALUES (23, 5, 13); $swap WHERE id = 3"
		],
		[
			'a parent is replaced under its children',
			"SET CONSTRAINTS ALL DEFERRED; DELETE FROM customer WHERE id = 4;
			 INSERT INTO customer VALUES (4, 'north')"
		],
		[
			'a grandchild comes ahead of its parent',
			"INSERT INTO line VALUES (13, 7); $swap WHERE id = 3"
		],
		[ 'a parent without a foreign key goes', 'DELETE FROM orders WHERE id = 14' ])
	{
		$pub->sql("BEGIN; $case->[1]; COMMIT");
		delivers($pub, $sub, $case->[0], family('north'));
	}
	$pub->backlog(
		"$swap; UPDATE line SET n = n + 1; $swap WHERE id > 2; DELETE FROM line WHERE n = 3");
	delivers($pub, $sub, 'a backlog', family('north'));
	$pub->backlog(
		"$swap; ALTER TABLE orders ADD note text; $swap WHERE id > 2; UPDATE orders SET note = id");
	delivers($pub, $sub, 'a backlog with DDL', family('north'));

	$pub->sql(q{SELECT replicate.alter_subscription('s', parameters => '{"region": "south"}')});
	delivers($pub, $sub, 'other parameters', family('south'));
	alter_article($pub, 'customer', row_filter => "region = 'north'");
	delivers($pub, $sub, "another filter of the parent's", family('north'));
	$sub->sql('DELETE FROM line; INSERT INTO line VALUES (0, 0)');
	resync($pub);
	delivers($pub, $sub, 'a resync', family('north'));

	fails_with($pub, $_, qr/join filter of table public.line/, qr/alter_article/, $_)
	  for 'ALTER TABLE line DROP orders', 'DROP TABLE orders',
	  'ALTER TABLE line ALTER orders TYPE text';
	$pub->sql('TRUNCATE orders');
	delivers($pub, $sub, 'TRUNCATE of a parent', family('north'));
	alter_article($pub, 'line', join_filter => '');
	delivers($pub, $sub, 'no join filter', family('north'), line => 'line');
};

scenario $servers, 'interrupted', $schema, sub {
	my ($pub, $sub) = @_;

	add_article($pub, 'customer', row_filter => "region = 'north'");
	add_article($pub, 'orders', join_filter => 'customer');
	add_article($pub, 'line', join_filter => 'line.orders = orders.id');
	$sub->sql($pub->call('script_publication', 'p'));
	my %locks = map { $_ => $sub->session("BEGIN; LOCK $_ IN SHARE MODE") } qw(line_1 line_2);
	my $waiting = 'SELECT min(relation::regclass::text) FROM pg_locks WHERE NOT granted';

	$pub->subscribe($sub);
	my $first = wait_until('the copy of a partition', sub { $sub->sql($waiting) });
	$pub->sql('INSERT INTO orders VALUES (30, 1); INSERT INTO line VALUES (30, 1), (30, 2)');
	$pub->sql('SELECT pg_terminate_backend(' . $pub->worker_pid('agent') . ', 60000)');
	delete($locks{$first})->quit;
	$sub->wait_for($waiting, keys %locks);
	$pub->sql("$swap WHERE id = 1");
	$_->quit for values %locks;
	delivers($pub, $sub, 'a first copy at two cuts', family('north'));

	$pub->call('drop_subscription', 's');
	$pub->sql($swap);
	$pub->subscribe($sub, init => 'nosync');
	delivers($pub, $sub, 'nosync mends by the filters', family('north'));
	my $published = $sub->sql('SELECT count(*) FROM line');
	$sub->sql('DELETE FROM line');
	is($pub->sql("SELECT count(*) FROM replicate.diff('s', 'line')"),
		$published, 'diff goes by them too');
	my $withheld = $pub->sql("SELECT count(*) - $published FROM line");
	resync($pub, "direction => 'to_publisher'", 'remove => true');
	is($pub->sql('SELECT count(*) FROM line'),
		$withheld, 'and a resync to the publisher spares withheld rows');
};

scenario $servers, 'later', "
	CREATE TABLE head (a int, b text, shown boolean, PRIMARY KEY (a, b));
	CREATE TABLE part (id int PRIMARY KEY, x bigint, y text, hidden int);
	INSERT INTO head VALUES (1, 'a\"', true), (1, 'b', false);
	INSERT INTO part VALUES (1, 1, 'a\"'), (2, 1, 'b'), (3, 1, 'a\"'), (4, 1, 'b');", sub {
	my ($pub, $sub) = @_;
	my %expected = (
		heads => 'head WHERE shown',
		parts => 'SELECT id, x, y FROM part JOIN head ON (a, b) = (x, y) WHERE shown AND id < 3');

	add_article($pub, 'head', row_filter => 'shown', target => 'heads');
	$pub->subscribe($sub);
	$pub->sync;
	add_article(
		$pub, 'part',
		join_filter => 'head.a = part.x AND part.y = head.b',
		row_filter => 'id < 3',
		columns => '{id,x,y}',
		target => 'parts');
	delivers($pub, $sub, 'a child is added, with other options', %expected);
	$pub->sql('UPDATE head SET shown = NOT shown');
	delivers($pub, $sub, 'and follows', %expected);
};

scenario $servers, 'large', "CREATE EXTENSION citext;
	CREATE TABLE child (name citext, n int);
	CREATE TABLE parent (name citext PRIMARY KEY, shown boolean);
	CREATE INDEX ON child (name);", sub {
	my ($pub, $sub) = @_;
	my %expected = (child => 'SELECT child.* FROM child JOIN parent USING (name) WHERE shown');

	add_article($pub, 'parent', row_filter => 'shown');
	add_article($pub, 'child', join_filter => 'child.name = parent.name');
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql(
		"INSERT INTO parent SELECT repeat(md5(g::text), 20), g % 2 = 0 FROM generate_series(1, 5000) g;
		INSERT INTO child SELECT upper(name), 1 FROM parent");
	delivers($pub, $sub, "keys match by their type's equality", %expected);
	$pub->sql('UPDATE parent SET shown = NOT shown');
	delivers($pub, $sub, 'more parents move than are noted', %expected);
	$pub->sql("UPDATE parent SET shown = NOT shown WHERE name < '1'");
	delivers($pub, $sub, 'and then fewer', %expected);
};

done_testing();
