# A built-in subscription is replaced under load, by the commands of the manual.
use strict;
use warnings FATAL => 'all';

use Replicate::Page;
use Replicate::Test;
use Test::More;

my ($pub, $sub) = map { Replicate::Database->create($_, 'bank') } start_publisher(),
  start_subscriber();
my $page = Replicate::Page->new('docs/migrating.md', de1 => $sub);

$pub->init_pgbench;
$sub->start(qw(pgbench -i -I dtp))->finish or die 'pgbench failed';
$_->sql('CREATE TABLE staff (id int PRIMARY KEY, name text, pay int)') for $pub, $sub;
$pub->sql(
	"INSERT INTO staff VALUES (1, 'shown', 10), (2, 'withheld', 20);
	 CREATE PUBLICATION old_sales FOR TABLE pgbench_accounts, pgbench_branches, pgbench_tellers,
	                                        pgbench_history, staff (id, name) WHERE (id = 1)");
$sub->sql(
	"CREATE ROLE repl LOGIN SUPERUSER;
	 CREATE SUBSCRIPTION old_delaware CONNECTION '${\ $pub->dsn}' PUBLICATION old_sales");
$sub->wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");

my $copied = $sub->sql('SELECT xmin FROM pgbench_accounts LIMIT 1');
my $pgbench = $pub->start_pgbench(qw(-R 300));

# Transactions commit before, between and after the steps. The history has no key to hide a double.
$sub->wait_for_history(50);
$page->run($pub, qr/CREATE EXTENSION/);
$sub->wait_for_history(50);
$page->run($sub, qr/DROP SUBSCRIPTION/);
$pub->wait_for_history(50);
$page->run($pub, qr/nosync/);
$sub->wait_for_history(50);
$pub->stop_pgbench($pgbench);
$pub->sync('delaware');
$page->is_covered;

my ($expected, $actual) = map { $_->contents } $pub, $sub;
delete @{$_}{ grep { /staff/ } keys %$_ } for $expected, $actual;
is(scalar keys %$actual, 4, "pgbench's tables are compared");
is_deeply($actual, $expected, 'no change is lost or doubled');
is($sub->sql('TABLE staff'), '1|shown|', 'what was withheld still is');
is( $sub->sql(
		"SELECT count(*) FROM pgbench_accounts
		  WHERE xmin <> '$copied' AND aid NOT IN (SELECT aid FROM pgbench_history)"),
	0,
	'no row that had not changed was written again');
is($pub->sql("SELECT count(*) FROM replicate.conflicts WHERE resolution <> 'resynced'"),
	0, 'no delivery has met a conflict');
is($pub->sql('SELECT plugin FROM pg_replication_slots'), 'replicate', 'the old slot is gone');

done_testing();
