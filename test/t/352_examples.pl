# The examples of the README and of the pages on everyday use, taken from those pages.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Page;
use Replicate::Test;
use Test::More;

my $publisher = start_subscriber(
	'publisher',
	Replicate::Page->new('README.md')->example(qr/wal_level/),
	'max_worker_processes = 24');
my $subscriber = start_subscriber();
my ($pub, $sub) = map { Replicate::Database->create($_, 'bank') } $publisher, $subscriber;
my @pages;

sub page
{
	my ($file) = @_;

	push @pages, Replicate::Page->new($file, map { $_ => $sub } qw(de1 n1 kiosk));
	return $pages[-1];
}

sub damage
{
	return $sub->sql(
		"DELETE FROM accounts WHERE id = 1; UPDATE accounts SET note = 'edited' WHERE id = 2;
		 INSERT INTO accounts VALUES (0, 'extra')");
}

$pub->sql(
	q{CREATE ROLE app; CREATE ROLE operator;
	CREATE TABLE accounts (id int PRIMARY KEY, note text);
	CREATE TABLE transfers (id int PRIMARY KEY, at timestamptz DEFAULT now());
	ALTER TABLE accounts OWNER TO app;
	INSERT INTO accounts SELECT generate_series(1, 1000); INSERT INTO transfers SELECT generate_series(1, 100);
	CREATE SCHEMA archive; CREATE TABLE archive.statements AS SELECT 1 AS id});

my ($readme, $setup) = (page('README.md'), page('docs/setup.md'));
$setup->run($sub, qr/CREATE ROLE repl/);
like($readme->run($pub, qr/create_subscription/), qr/^delaware\|sales\|/m, 'the README subscribes');
$pub->sync('delaware');
is($sub->sql('SELECT count(*) FROM accounts'), 1000, 'and the rows arrive');
unlike($setup->run($pub, qr/check_setup/), qr/\|f\|/, 'the setup is found complete');

my $validation = page('docs/validation.md');
damage();
is( $validation->run($pub, qr/validate\('delaware'\)/),
	"public.accounts|1000|1000|1|1|1\npublic.transfers|100|100|0|0|0",
	'validation counts as shown');
is( $validation->run($pub, qr/'count'/),
	"public.transfers|100|100|0|0|0\npublic.accounts|1000|1000|||",
	'or does less');
is(scalar(split /\n/, $validation->run($pub, qr/\.diff/)), 3, 'the rows are listed');
like($validation->run($pub, qr/dry_run/), qr/(^public.accounts\|1\|1\|1\|.*){2}/ms, 'and mended');
$sub->sql("INSERT INTO accounts VALUES (1001, 'lost')");
like($validation->run($pub, qr/to_publisher/), qr/^public.accounts\|1\|0\|0/, 'or brought back');

my $conflicts = page('docs/conflicts.md');
$pub->sync('delaware');
like($conflicts->run($pub, qr/local_row/), qr/^2\|edited$/m, 'a replaced row can be read');
$conflicts->run($pub, qr/'stop'/);
$sub->sql('DELETE FROM accounts WHERE id = 3');
$pub->sql("UPDATE accounts SET note = 'new' WHERE id = 3");
$pub->wait_for('SELECT state FROM replicate.status', 'stopped');
$conflicts->run($pub, qr/resync/);
$pub->sync('delaware');
is($sub->sql('SELECT note FROM accounts WHERE id = 3'), 'new', 'a resync ends a conflict');

my $ddl = page('docs/ddl.md');
$sub->sql('ALTER TABLE accounts ADD closed bool');
$pub->sql('ALTER TABLE accounts ADD closed bool');
$pub->wait_for('SELECT state FROM replicate.status', 'stopped');
my $lsn = $pub->sql('SELECT error_lsn FROM replicate.status');
like(
	$pub->sql($ddl->example(qr/browse_commands/) =~ s{0/1A2B3C8}{$lsn}r),
	qr/already exists.*^\Q$lsn\E\|.*ADD closed/ms,
	'DDL that has failed is found');
$pub->sql($ddl->example(qr/skip_transaction/) =~ s{0/1A2B3C8}{$lsn}r);
is($pub->sql('SELECT skipped FROM replicate.status'), 0, 'and skipped');

$validation->run($pub, qr/add_article/);
$pub->sync('delaware');
$validation->run($pub, qr/reinitialize/);
$pub->sync('delaware');
is_deeply($sub->contents, $pub->contents, 'a table is added, and all starts over');

$pub->call('drop_subscription', 'delaware');
$sub->wait_for('SELECT count(*) = 0 FROM replicate.subscriber_positions');
$sub->sql('DELETE FROM transfers WHERE id = 1');
$validation->run($pub, qr/nosync/);
$pub->sync('delaware');
is_deeply($sub->contents, $pub->contents, 'a subscriber that has the tables is mended');

$validation->run($pub, qr/validate_every/);
page('docs/streams.md')->run($pub, qr/streams/);
$ddl->run($pub, qr/replicate_ddl/);
page('docs/monitoring/README.md')->run($pub, qr/prometheus/);
is( $pub->sql(
		'SET ROLE prometheus; SELECT validate_every, auto_resync, streams, replicate_ddl
		   FROM replicate.subscriptions JOIN replicate.publications USING (publication)'),
	'01:00:00|t|4|f',
	'options are set, and can be monitored');
$setup->run($pub, qr/TO operator/);
is($pub->error('SET SESSION AUTHORIZATION operator;' . $pub->sync_call('delaware')),
	'', 'administration is granted');
$setup->run($pub, qr/DROP EXTENSION/);
$pub->wait_for_no_trace;

($pub, $sub) = database_pair(
	$publisher, $subscriber, 'shop', q{
	CREATE TABLE customer (id int PRIMARY KEY, name text, region text, card text);
	CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customer);
	CREATE TABLE line (id int PRIMARY KEY, order_id int);
	CREATE TABLE stock (id int PRIMARY KEY, branch int);
	CREATE TABLE returns (id int PRIMARY KEY);
	INSERT INTO customer VALUES (1, 'Ann', 'north', 'secret'), (2, 'Bob', 'south', 'secret');
	INSERT INTO orders VALUES (1, 1), (2, 2); INSERT INTO line VALUES (1, 1), (2, 2);
	INSERT INTO stock VALUES (1, 1), (2, 2), (3, 3); INSERT INTO returns VALUES (1);
	CREATE SCHEMA shop; CREATE TABLE shop.price AS SELECT 1 AS amount;
	CREATE PROCEDURE raise_prices() BEGIN ATOMIC UPDATE shop.price SET amount = amount + 1; END;});
$pub->sql(
	"SELECT replicate.create_publication('sales', '{}'), replicate.create_publication('prices', '{shop.price}')"
);

my $articles = page('docs/articles.md');
$articles->run($pub, $_) for qr/create_subscription/, qr/'line'/, qr/'branches'/, qr/target/;
$pub->sync('north');
is( $sub->sql(
		'TABLE customer; TABLE orders; TABLE line; SELECT sum(id) FROM stock; TABLE branches.returns_east'
	),
	"1|Ann|north\n1|1\n1|1\n4\n1",
	'articles are filtered and renamed');
$articles->run($pub, qr/replicate_execution/);
is($pub->sql('SELECT publication FROM replicate.articles WHERE replicate_execution'),
	'prices', 'a call is published');

my $scripted = Replicate::Database->create($subscriber, 'scripted');
my ($from, $to) = map { '"' . $_->dsn . '"' } $pub, $scripted;
system_or_bail('sh', '-c',
	$articles->example(qr/script_publication/) =~ s/-h n1 shop/-X -v ON_ERROR_STOP=1 $to/r =~
	  s/ shop / -X $from /r);
is($scripted->sql("SELECT count(*) FROM pg_proc WHERE proname ~ 'customer'"),
	3, 'the script creates apply routines');

page('docs/snapshots.md')->run($pub, qr/create_publication/);
is($sub->sql('TABLE shop.price'), 1, 'a snapshot is delivered');

$_->is_covered for @pages;

done_testing();
