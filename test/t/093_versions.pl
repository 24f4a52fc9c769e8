# A subscriber of another major version, whose pg_config is in REPLICATE_OTHER_PG_CONFIG.
use strict;
use warnings FATAL => 'all';

use File::Basename qw(dirname);
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $other = $ENV{REPLICATE_OTHER_PG_CONFIG}
  or plan skip_all => 'REPLICATE_OTHER_PG_CONFIG does not name another installation';
my ($bindir) = run_command([ $other, '--bindir' ]);

my $publisher = start_publisher();
my $subscriber = PostgreSQL::Test::Cluster->new('subscriber', install_path => dirname($bindir));
$subscriber->init(extra => [ '--encoding=UTF8', '--no-locale' ]);
$subscriber->append_conf('postgresql.conf', 'log_statement = none');
$subscriber->start;
isnt($subscriber->pg_version->major, $publisher->pg_version->major, 'the versions differ');

for my $schema (qw(shop exotic))
{
	my ($pub, $sub) =
	  replicated_pair($publisher, $subscriber, $schema, slurp_file("test/schemas/$schema.sql"));

	converges($pub, $sub, "the first copy of the $schema schema");
	is(drift($pub), '', 'validates');
	$pub->sql('DROP EXTENSION replicate');
}

my ($pub, $sub) = database_pair(
	$publisher, $subscriber, 'changes', q{
	CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, region text NOT NULL, secret text);
	CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customer, amount numeric, doc jsonb,
	                     at timestamptz DEFAULT now(), took interval DEFAULT '1 day 2 s');
	CREATE TABLE hashed (id int, "system_user" text, UNIQUE (id, "system_user"))
	    PARTITION BY HASH (id, "system_user");
	CREATE TABLE hashed_0 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
	CREATE TABLE hashed_1 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 1);
	INSERT INTO customer (region) VALUES ('north'), ('south');
	INSERT INTO orders (customer, amount, doc) SELECT g % 2 + 1, g / 3.0, to_jsonb(g) FROM generate_series(1, 200) g;
	INSERT INTO hashed SELECT g, g FROM generate_series(1, 200) g;});
my %expected = (
	customer => "SELECT id, region FROM customer WHERE region = 'north'",
	orders => "orders WHERE customer IN (SELECT id FROM customer WHERE region = 'north')",
	flat => 'hashed');

$pub->publish;
alter_article($pub, 'customer', columns => '{id,region}', row_filter => "region = 'north'");
alter_article($pub, 'orders', join_filter => 'customer');
alter_article($pub, 'hashed', target => 'flat');
$pub->subscribe($sub);
delivers($pub, $sub, 'the first copy, with options', %expected);

$pub->sql(
	q{UPDATE customer SET region = CASE region WHEN 'north' THEN 'south' ELSE 'north' END;
	TRUNCATE hashed_0; UPDATE hashed SET id = -id;
	CREATE TYPE mood AS ENUM ('good'); ALTER TYPE mood ADD VALUE 'bad';
	CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0);
	ALTER TABLE orders ADD mood mood NOT NULL DEFAULT 'bad', ADD noise float8 DEFAULT random(),
	                   ALTER amount TYPE numeric(10, 2), ALTER customer SET NOT NULL;
	CREATE INDEX CONCURRENTLY ON orders (mood, at);
	CREATE TABLE later (id positive PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED, "system_user" text);
	INSERT INTO later VALUES (1);
	CREATE VIEW moods AS SELECT mood, count(*) FROM orders GROUP BY 1;
	CREATE MATERIALIZED VIEW latest AS SELECT max(id) FROM later;
	CREATE TABLE made AS SELECT g, random() FROM generate_series(1, 3) g;
	ALTER TABLE later RENAME "system_user" TO note; INSERT INTO later VALUES (2); REFRESH MATERIALIZED VIEW latest}
);
delivers($pub, $sub, 'the stream and DDL', %expected, map { $_ => $_ } qw(later latest made));

$sub->sql('UPDATE orders SET amount = 0 WHERE id < 5; DELETE FROM later');
is(resync($pub), 'later 2 0 0, orders 0 0 2', 'a resync');
delivers($pub, $sub, 'mends it', %expected);

done_testing();
