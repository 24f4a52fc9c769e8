# DDL that is not replicated neither fails because of replication nor makes it lose rows unseen.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

sub tables
{
	my (@names) = @_;
	return join '',
	  map { "CREATE TABLE $_ (id int PRIMARY KEY, n int); INSERT INTO $_ VALUES (1, 100);" } @names;
}

# The fifth article takes the place of the second and third.
my ($pub, $sub) =
  replicated_pair($publisher, $subscriber, 'altered', tables(qw(a b c d)), replicate_ddl => 0);
$pub->sql('BEGIN;' . tables('e') . 'DROP TABLE b, c; COMMIT; INSERT INTO e VALUES (2, 0)');
$pub->sync;
$sub->sql('DROP TABLE b, c');
converges($pub, $sub, 'a table that is created as others are dropped');

$pub->pause_subscription;
$pub->sql('BEGIN; UPDATE a SET n = n - 10; UPDATE d SET n = n + 10; COMMIT; DROP TABLE d');
$pub->call('resume_subscription', 's');
$pub->sync;
is($sub->sql('SELECT a.n, d.n FROM a, d'), '90|110', "a dropped table's queued changes arrive");
$sub->sql('DROP TABLE d');

$pub->sql('ALTER TABLE a RENAME TO renamed; UPDATE renamed SET n = 1');
stops_with($pub, qr/renamed/, 'a table that is renamed only on the publisher');
$sub->sql('ALTER TABLE a RENAME TO renamed');
$pub->sql(tables('a') . 'UPDATE renamed SET n = 2');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'it goes by its new name, and another table can have the old one');

my $old = $pub->session('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
$pub->sql(tables('newer'));
is($old->query_safe("ALTER TABLE newer ALTER n SET DEFAULT 0; COMMIT; SELECT 'done'"),
	'done', "a table that is newer than the transaction's snapshot can be altered");
$old->quit;

for my $statement ('ALTER DATABASE altered RENAME TO moved; ALTER DATABASE moved RENAME TO altered',
	'CREATE DATABASE copied TEMPLATE altered; DROP DATABASE copied')
{
	$pub->worker_pids;
	is(Replicate::Database->new($publisher, 'postgres')->error($statement), '', $statement);
	$pub->sql('UPDATE a SET n = n + 1');
	converges($pub, $sub, 'delivery goes on afterwards');
}

($pub, $sub) = database_pair($publisher, $subscriber, 'listed', tables(qw(a b)));
$pub->call('create_publication', 'p', '{a, b}');
my $dropping = $pub->session('BEGIN; DROP TABLE a');
is($pub->error("SET lock_timeout = '2s'; DROP TABLE b"), '', 'drops do not wait for each other');
$dropping->quit;

($pub, $sub) = database_pair(
	$publisher, $subscriber, 'unlogged', q{
	CREATE TABLE part (id int PRIMARY KEY) PARTITION BY LIST (id);
	CREATE UNLOGGED TABLE fleeting PARTITION OF part FOR VALUES IN (1);
});
fails_with($pub, "SELECT replicate.create_publication('p', '{part}')",
	qr/fleeting/, qr/\S/, 'a listed table with an unlogged partition is refused');
for my $statement ("SELECT replicate.create_publication('p')",
	'CREATE UNLOGGED TABLE fleeting_too PARTITION OF part FOR VALUES IN (2)')
{
	my (undef, undef, $messages) = $publisher->psql('unlogged', $statement);
	like($messages, qr/WARNING: .*fleeting/, "a warning from $statement");
}

done_testing();
