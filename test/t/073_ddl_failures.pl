# DDL that fails on a subscriber, that is skipped, or that comes while tables are being loaded.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog;
use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'failing');
my $other = Replicate::Database->create($subscriber, 'other');
$pub->subscribe($other, name => 'other');
$pub->sync('other');

sub skip_call
{
	my ($lsn, $tables) = @_;
	return sprintf "SELECT replicate.skip_transaction('s', '%s', %s)", $lsn,
	  $tables ? "'$tables'" : 'NULL';
}

sub resume_and_mend
{
	$pub->call('resume_subscription', 's');
	$pub->sync;
	return $pub->call('apply_skipped', 's');
}

$sub->sql('CREATE INDEX clash ON item (id)');
$pub->sql(
	"UPDATE item SET note = 'before' WHERE id = 1;
	BEGIN; UPDATE item SET note = 'with' WHERE id = 2; CREATE INDEX clash ON item (note); COMMIT");
stops_with($pub, qr/index public\.clash.*already exists/, 'DDL that fails');
is($sub->sql('SELECT note FROM item ORDER BY id'),
	"before\ntwo\nthree", 'the subscriber has all before that transaction, and nothing of it');
converges($pub, $other, 'another subscriber goes on', subscription => 'other');
is(pending($pub, 'tables'), '{"DDL": 1, "public.item": 1}', 'DDL is listed like a table');
my $lsn = pending($pub, 'lsn');
like($pub->status('hint'), qr/skip_transaction\('s', '$lsn'/, 'the hint offers to skip it');
is( $pub->sql(
		"SELECT ordinal, operation, statement FROM replicate.browse_commands('$lsn', '{DDL}')"),
	'2|DDL|CREATE INDEX clash ON item (note);',
	'and browsed in its place');
$sub->sql('DROP INDEX clash');
$pub->call('resume_subscription', 's');
mirrors($pub, $sub, 'it can be retried');
$pub->call('drop_subscription', 'other');

$sub->sql('CREATE VIEW v AS SELECT 1 AS other_column');
$pub->sql('BEGIN; DELETE FROM item WHERE id = 3; CREATE VIEW v AS TABLE item; COMMIT; DROP VIEW v');
$pub->wait_for_state('stopped');
$pub->sql(skip_call(pending($pub, 'min(lsn)'), '{DDL}'));
mirrors($pub, $sub, 'or skipped alone, which lets delivery go on');
$pub->call('apply_skipped', 's');

for my $case (
	[ 'a column', 'ALTER TABLE item ADD n int', 'UPDATE item SET n = 1' ],
	[ 'a rename', 'ALTER TABLE item RENAME n TO m', 'UPDATE item SET m = 2' ],
	[ 'a type', 'ALTER TABLE item ALTER m TYPE text', "UPDATE item SET m = 'x'" ],
	[
		'a table',
		"CREATE TYPE e AS ENUM (); CREATE TABLE t (id int PRIMARY KEY, e e)",
		'INSERT INTO t VALUES (1)'
	],
	[ 'a label', "ALTER TYPE e ADD VALUE 'a'", "UPDATE t SET e = 'a'" ],
	[ 'a new schema name', 'ALTER SCHEMA public RENAME TO app', 'DELETE FROM app.t' ],
	[ 'the old one', 'ALTER SCHEMA app RENAME TO public', 'INSERT INTO t VALUES (1)' ])
{
	my ($what, $ddl, $dml) = @$case;

	$pub->pause_subscription;
	my ($first, $later) = enqueue($pub, $ddl, $dml);
	fails_with($pub, skip_call($first), qr/later rows need.*Transaction $later has rows/s,
		qr/by hand/, "$what that later rows need cannot be skipped");
	$sub->sql($ddl);
	is($pub->error(skip_call($first)), '', 'until the subscriber has it');
	resume_and_mend();
}
converges($pub, $sub, 'the rows arrive after such skips');

$pub->pause_subscription;
($lsn) =
  enqueue($pub, 'ALTER TABLE item ADD unsent int; UPDATE item SET unsent = 1', 'DELETE FROM t');
fails_with(
	$pub,
	skip_call($lsn, '{DDL}'),
	qr/later rows need/,
	qr/by hand/, "the transaction's own rows count");
is($pub->error(skip_call($lsn)), '', 'unless they are skipped too');
$pub->sql('ALTER TABLE item DROP IF EXISTS unsent');
resume_and_mend();
converges($pub, $sub, 'a skipped column that is dropped again');

# The server lets these pass a transaction that has written the table.
$pub->sql('CREATE TYPE pair AS (e e[]); CREATE SCHEMA app; CREATE TABLE app.nested (p pair)');
$pub->sql("INSERT INTO app.nested VALUES (ROW('{a}'))");
for my $ddl (
	"ALTER TYPE e RENAME VALUE 'a' TO 'b'",
	'ALTER TYPE pair ADD ATTRIBUTE n int',
	'ALTER SCHEMA app RENAME TO renamed')
{
	my $writer = $pub->session('BEGIN; INSERT INTO app.nested TABLE app.nested');
	my $migration = $pub->start_sql($ddl);

	$pub->blocked_pid;
	$writer->query_safe('COMMIT');
	$writer->quit;
	$migration->finish;
	converges($pub, $sub, "$ddl waits for an open transaction");
}
$pub->sql('DROP EXTENSION replicate');

# A load waits for this table, which the subscriber has already.
my $slow = 'CREATE TABLE slow (id int PRIMARY KEY);';
my $migration = q{
	ALTER TABLE item ADD r float8 DEFAULT random();
	ALTER TABLE item RENAME TO thing;
	CREATE INDEX ON thing (r);
	CREATE TABLE heir () INHERITS (thing);
	INSERT INTO heir VALUES (4);
	UPDATE thing SET note = 'migrated'};

for my $load ('first copy', 'loader')
{
	for my $crashes (0, 1)
	{
		($pub, $sub) = database_pair($publisher, $subscriber, ($load =~ tr/ /_/r) . $crashes);
		$pub->sql("$slow INSERT INTO slow VALUES (1); CREATE TABLE last (id serial PRIMARY KEY)");
		$sub->sql($slow);
		my $blocker = $sub->session('BEGIN; INSERT INTO slow VALUES (1)');

		$pub->call('create_publication', 'p', $load eq 'loader' ? '{item}' : '{item, slow, last}');
		$pub->subscribe($sub);
		if ($load eq 'loader')
		{
			$pub->sync;
			$pub->sql("SELECT replicate.add_article('p', t) FROM unnest('{slow, last}'::text[]) t");
		}
		$sub->blocked_pid;
		$pub->sql($migration);
		crash($publisher) if $crashes;
		$blocker->quit;
		$pub->sql('ALTER TABLE last RENAME id TO key; INSERT INTO last DEFAULT VALUES');
		mirrors($pub, $sub, "DDL during the $load" . ($crashes ? ', and a crash' : ''));
		$pub->sql('DROP EXTENSION replicate');
	}
}

done_testing();
