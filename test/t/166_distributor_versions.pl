# A publisher and its distributor of different major versions.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Distributor;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $other = $ENV{REPLICATE_OTHER_INSTALL}
  or plan skip_all => 'REPLICATE_OTHER_PG_CONFIG does not name another installation';

my $publisher = start_publisher();
my $distributor = PostgreSQL::Test::Cluster->new('distributor', install_path => $other);
$distributor->init(extra => [ '--encoding=UTF8', '--no-locale' ]);
$distributor->append_conf('postgresql.conf',
	slurp_file('test/publisher.conf') . 'log_statement = none');
$distributor->start;
isnt($distributor->pg_version->major, $publisher->pg_version->major, 'the versions differ');

my ($pub, $sub) = database_pair(
	$publisher, start_subscriber(), 'shop', q{
	CREATE TABLE customer (id serial PRIMARY KEY, region text, secret text);
	CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customer, amount numeric, doc jsonb,
	                     at timestamptz DEFAULT now(), tags text[] DEFAULT '{a,b}');
	INSERT INTO customer (region) VALUES ('north'), ('south');
	INSERT INTO orders (customer, amount, doc) SELECT g % 2 + 1, g / 3.0, to_jsonb(g) FROM generate_series(1, 200) g}
);
$pub->publish;
$pub->sql(
	q{
	SELECT replicate.alter_article('p', 'customer', columns => '{id, region}',
	                               row_filter => $$lower(region) = replicate.parameter('region')$$);
	SELECT replicate.alter_article('p', 'orders', join_filter => 'customer')});
my $dist = distribute($distributor, $pub);
$dist->subscribe($sub, parameters => '{"region": "north"}');

sub has_northern_orders
{
	my ($test_name) = @_;
	my $query =
	  "SELECT o.* FROM orders o JOIN customer c ON c.id = customer WHERE region = 'north' ORDER BY 1";
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$dist->sync;
	return is($sub->sql('SELECT * FROM orders ORDER BY id'), $pub->sql($query), $test_name);
}
has_northern_orders('the first copy is filtered');

$pub->sql(
	q{
	UPDATE customer SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END;
	CREATE TYPE mood AS ENUM ('good', 'bad');
	ALTER TABLE orders ADD mood mood NOT NULL DEFAULT 'bad';
	INSERT INTO orders (customer) VALUES (1), (2)});
has_northern_orders('so is the stream, with DDL');
is($sub->sql('SELECT last_value FROM orders_id_seq'), '202', 'sequences follow');

$sub->sql('UPDATE orders SET amount = 0 WHERE id < 5');
is(drift($dist), 'orders 0 0 2', 'validation finds drift');
resync($dist);
has_northern_orders('and a resync mends it');

done_testing();
