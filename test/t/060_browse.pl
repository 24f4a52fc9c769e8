# Looking into the queue: pending_transactions and browse_commands.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Backlog;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'browse', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	CREATE TABLE "Other" (id int PRIMARY KEY, note text);
});

sub commands
{
	my ($columns, @arguments) = @_;
	my $list = join ', ', map { "'$_'" } @arguments;

	return $pub->sql("SELECT $columns FROM replicate.browse_commands($list)");
}

is(pending($pub, 'count(*)'), 0, 'nothing is pending when caught up');

$pub->pause_subscription;
my $began = $pub->sql('SELECT now()');
my ($mixed, $truncate) = enqueue(
	$pub, q{
	INSERT INTO item VALUES (1, 'one');
	INSERT INTO "Other" VALUES (7, NULL);
	SAVEPOINT undone; INSERT INTO item VALUES (9); ROLLBACK TO undone;
	UPDATE item SET id = 2;
	DELETE FROM item}, 'TRUNCATE item');
is( pending($pub, 'lsn, commands, tables, delivering'),
	qq[$mixed|4|{"public.item": 3, "public.\\"Other\\"": 1}|f\n$truncate|1|{"public.item": 1}|f],
	'transactions are listed in order, with the commands of each table');
is(pending($pub, "bool_and(bytes > 0 AND committed_at BETWEEN '$began' AND now())"),
	't', 'and with their size and time');

is( commands("ordinal, table_name, operation, key->'id', new_row", $mixed),
	join("\n",
		'1|public.item|INSERT|1|{"id": 1, "note": "one"}',
		'2|public."Other"|INSERT|7|{"id": 7, "note": null}',
		'3|public.item|UPDATE|1|{"id": 2, "note": "one"}',
		'4|public.item|DELETE|2|'),
	'commands are shown as rows');
is(commands('operation, key, new_row', $truncate), 'TRUNCATE||', 'a truncation has no row');
is(commands('ordinal', $mixed, '{item}'), "1\n3\n4", 'choosing a table keeps the ordinals');
is( $pub->sql(
		"SELECT count(*) FROM replicate.pending_transactions('s') t,
		        LATERAL replicate.browse_commands(t.lsn)"),
	5,
	'the two can be joined');

my $before = commands('*', $mixed);
$pub->call('resume_subscription', 's');
$pub->sync;
is(pending($pub, 'count(*)'), 0, 'delivered transactions leave the list');
$pub->sql('ALTER TABLE item DROP note');
is(commands('*', $mixed), $before, 'but can still be browsed, with the columns of their time');

$pub->pause_subscription;
my ($large) = enqueue($pub,
		'SAVEPOINT undone;'
	  . bulk_load('"Other"') =~ s/SELECT g,/SELECT -g,/r
	  . '; ROLLBACK TO undone; DELETE FROM "Other";'
	  . bulk_load('"Other"'));
is(pending($pub, 'commands'), $BULK_ROWS + 1, 'a large transaction counts only what it committed');
is( commands("count(*), max(ordinal), min((key->>'id')::int)", $large),
	join('|', $BULK_ROWS + 1, $BULK_ROWS + 1, 1),
	'and shows only that');

# Counted in a second run, which has the catalogs cached.
sub pages_read
{
	my ($query) = @_;
	my $plans = $pub->sql("EXPLAIN (ANALYZE, BUFFERS, FORMAT YAML) $query;" x 2);
	my ($hit, $read) =
	  $plans =~ /.*- Plan:.*?Shared Hit Blocks: (\d+)\s+Shared Read Blocks: (\d+)/s;

	return $hit + $read;
}

$pub->sql(
	q{
	SET synchronous_commit = off;
	DO $$ BEGIN FOR i IN 1..2000 LOOP
		INSERT INTO "Other"
		SELECT -i, string_agg(md5(i || '/' || g), '') FROM generate_series(1, 50) g;
		COMMIT;
	END LOOP; END $$});

# Unlike the first, this one does not compress.
($large) = enqueue(
	$pub, q{
	UPDATE "Other"
	   SET note = (SELECT string_agg(md5(id || '/' || g), '') FROM generate_series(1, 20) g)}
);
is( pending($pub, 'count(*), sum(commands)'),
	$pub->status('pending_transactions, pending_commands'),
	'the list agrees with the status');
for my $listing ("pending_transactions('s')", "browse_commands('$large')")
{
	my $query = "SELECT * FROM replicate.$listing";

	cmp_ok(pages_read("$query LIMIT 1"), '<', pages_read($query) / 2, "LIMIT ends $listing early");
}

# The statements alone must bring a subscriber up to date.
for my $case (
	qw(builtin_types full_identity_duplicates generated_columns identity_always quoted_identifiers
	text_and_bytes toast_unchanged truncate_cascade user_types))
{
	my ($setup, $changes) = split /^-- \@changes$/m, slurp_file("test/cases/$case.sql");

	($pub, $sub) = replicated_pair($publisher, $subscriber, $case, $setup);
	$pub->pause_subscription;
	$pub->sql("$changes; SELECT replicate.trace('p')");

	my $script = $pub->sql(
		"SELECT statement FROM replicate.pending_transactions('s') t,
		        LATERAL replicate.browse_commands(t.lsn)");
	my $error = $sub->error("SET session_replication_role = replica; $script");
	is_deeply([ $error, $sub->contents ], [ '', $pub->contents ], "the statements of $case");
	$pub->sql('DROP EXTENSION replicate');
}

done_testing();
