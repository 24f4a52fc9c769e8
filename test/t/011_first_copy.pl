# The first copy: under load, beside open transactions and rewrites, and after a crash.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = database_pair($publisher, $subscriber, 'loaded', '');
$pub->init_pgbench;
my $load = $pub->start_pgbench;
$pub->wait_for_history(100);
$pub->publish;
$pub->subscribe($sub);
$pub->sync;
$sub->wait_for_history(100);
$pub->stop_pgbench($load);
converges($pub, $sub, 'a first copy under pgbench');

($pub, $sub) = database_pair($publisher, $subscriber, 'occupied');
$sub->sql("CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (9, 'mine')");
$pub->publish;
fails_with($pub, $pub->subscribe_call($sub), qr/item/, qr/\S/, 'a target with rows is refused');
is($sub->sql('TABLE item'), '9|mine', 'and keeps them');
$sub->sql('DELETE FROM item');
$pub->subscribe($sub);
converges($pub, $sub, 'an empty target is used');

# Capture passes this transaction's change before its table is published.
($pub, $sub) = database_pair($publisher, $subscriber, 'early_writer',
	'CREATE TABLE item (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY)');
$pub->call('create_publication', 'other', '{other}');
$pub->worker_pid('log reader');
my $writer = $pub->session('BEGIN; INSERT INTO item VALUES (1)');
my $setup = $pub->start_sql("SELECT replicate.create_publication('p')", $pub->subscribe_call($sub));
$pub->wait_for(
	"SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)
	     OR EXISTS (SELECT FROM replicate.status WHERE waiting_for IS NOT NULL)");
$writer->query_safe('INSERT INTO item VALUES (2); COMMIT');
$writer->quit;
$setup->finish;
converges($pub, $sub, 'a transaction that wrote before its table was published');

# Loading table tN on the subscriber waits for advisory lock N, so the test sets the pace.
my @numbers = 1 .. 4;
my $gated = q{
	CREATE FUNCTION pass(gate int) RETURNS bool LANGUAGE sql
		AS 'SELECT pg_advisory_xact_lock_shared(gate) IS NOT NULL';
	CREATE DOMAIN gate AS int CHECK (pass(VALUE));
} . join '', map {
	"CREATE TABLE t$_ (id int PRIMARY KEY, gate gate, n int);
	 CREATE INDEX ON t$_ (n);
	 INSERT INTO t$_ SELECT g, $_, 0 FROM generate_series(1, 1000) g; ANALYZE t$_;"
} @numbers;

sub start_gated_copy
{
	my ($name) = @_;

	($pub, $sub) = database_pair($publisher, $subscriber, $name, $gated);
	my $gates = $sub->session(join '', map { "SELECT pg_advisory_lock($_);" } @numbers);
	$pub->publish;
	$pub->subscribe($sub);
	return $gates;
}

sub table_at_gate
{
	my $query = "SELECT min(objid) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
	return wait_until('a table at its gate', sub { $sub->sql($query) });
}

# The copy's snapshot would see no rows in a table that is rewritten or truncated after it.
my $gates = start_gated_copy('rewritten');
my $loading = table_at_gate();
my ($rewritten, $truncated, $updated) = grep { $_ != $loading } @numbers;
$pub->sql("UPDATE t$loading SET n = 1; DELETE FROM t$updated WHERE id > 500");
my @rewrites = map { $pub->start_sql($_) }
  "ALTER TABLE t$rewritten ALTER n TYPE int USING n + 0",
  "TRUNCATE t$truncated; INSERT INTO t$truncated VALUES (1, $truncated, 1)";
ok($pub->wait_for('SELECT count(*) = 2 FROM pg_locks WHERE NOT granted'),
	'a rewrite and a TRUNCATE wait for the copy');
$gates->quit;
ok($_->finish, 'and then succeed') for @rewrites;
converges($pub, $sub, 'changes during the copy arrive once');

# The same, if the rewrite began first.
($pub, $sub) = database_pair($publisher, $subscriber, 'rewriting');
$pub->publish;
$pub->worker_pid('log reader');
$writer = $pub->session("BEGIN; ALTER TABLE item ALTER note TYPE text USING note || ''");
$setup = $pub->start_sql($pub->subscribe_call($sub));
$pub->blocked_pid;
$writer->query_safe('COMMIT');
$writer->quit;
$setup->finish;
converges($pub, $sub, 'a copy that had to wait for a rewrite');

for my $victim ($publisher, $subscriber)
{
	my $name = $victim->name;
	my @finished;

	$gates = start_gated_copy("${name}_crash");
	for (1 .. 2)
	{
		push @finished, table_at_gate();
		$gates->query_safe("SELECT pg_advisory_unlock($finished[-1])");
	}
	$loading = table_at_gate();

	ok( $pub->wait_for(
			'SELECT subscription, tables_done, tables_total, rows_done >= 2000, rows_total
			   FROM replicate.progress', 's|2|4|t|4000'),
		'progress counts tables and rows');
	is($pub->status('state'), 'initializing', 'the subscription is initializing');
	is($sub->sql("SELECT count(*) FROM pg_indexes WHERE tablename = 't$loading'"),
		0, 'rows load before indexes');

	# These are beyond the cut of the finished tables, but within that of the others.
	$pub->sql(
		join '',
		map { "UPDATE t$_ SET n = n + 1 WHERE id > 1; INSERT INTO t$_ VALUES (0, $_, 0);" }
		  @numbers);

	my $versions = join ' UNION ALL ',
	  map { "SELECT xmin::text, pg_relation_filenode(tableoid) FROM t$_ WHERE id = 1" } @finished;
	my $before = $sub->sql($versions);
	crash($victim);
	$gates->quit;

	converges($pub, $sub, "the copy resumes after a crash of the $name");
	is($sub->sql($versions), $before, 'finished tables are not copied again');
	is($sub->sql("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'"),
		8, 'every index is built');
	is($pub->sql('SELECT count(*) FROM replicate.progress'), 0, 'no progress is left to show');
}

done_testing();
