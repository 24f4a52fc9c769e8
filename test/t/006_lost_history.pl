# A slot that has lost changes is replaced, the gap is recorded, and the subscriber is mended.

use strict;
use warnings FATAL => 'all';

use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my %command = (runbook('Runbook', 'status'), runbook('The slot is lost', 'history'));
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'slots');
my $drop_slot = $pub->slot_query('pg_drop_replication_slot(slot_name)');
my $untouched = row_versions($sub, 'branch');

# Each of these happens to the slot while capture is paused.
for my $fault (
	[ dropped => $drop_slot ],
	[
		advanced => q{
		SELECT set_config(name, 'replicate', false)
		  FROM pg_settings WHERE name = 'output_plugin_libraries';
		SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn())
		  FROM pg_replication_slots}
	],
	[
		invalidated => q{
		ALTER SYSTEM SET max_slot_wal_keep_size = 0;
		SELECT pg_reload_conf();
		} . 'SELECT txid_current(), pg_switch_wal(); CHECKPOINT;' x 3 . q{
		ALTER SYSTEM RESET max_slot_wal_keep_size;
		SELECT pg_reload_conf()}
	])
{
	my ($name, $damage) = @$fault;
	my $load = start_load($pub);

	$pub->backlog("INSERT INTO journal VALUES (0); $damage");
	$pub->sync;
	more_rows($sub);
	$pub->stop_pgbench($load);
	is_mended_by_itself($pub, $sub, qr/slot was $name/, "slot $name");
	like(
		$pub->sql($command{history}),
		qr/^gap\|[^\n]*$name[^\n]*\nmending/m,
		"slot $name: the gap is recorded");
}
is(row_versions($sub, 'branch'), $untouched, 'rows that were equal are not written');

# A new slot cannot be made until the transactions that are running have ended.
my $open = $pub->session('BEGIN; SELECT txid_current()');
$pub->backlog("$drop_slot; UPDATE branch SET name = 'lost'");
$pub->blocked_pid;
is($pub->status('state, lag'), 'retrying|', 'a lost slot shows before it is replaced');
my $lock = $sub->session('BEGIN; LOCK branch');
$open->quit;
$sub->blocked_pid;
is($pub->status('state, lag = 0 IS TRUE'), 'resyncing|f', 'and so does the mending');
$lock->quit;
is_mended_by_itself($pub, $sub, qr/slot/, 'which ends');
is($pub->sql("SELECT count(*) FROM replicate.conflicts WHERE local_row ->> 'name' = 'Dover'"),
	1, 'the rows that it replaced are kept');

$pub->sql(
	"CREATE TYPE size AS ENUM ('small'); ALTER TABLE branch ADD size size, ADD code int NOT NULL DEFAULT 1; ALTER TABLE branch ALTER code DROP DEFAULT"
);
$pub->sync;
$pub->backlog(
	"$drop_slot;
	 ALTER TYPE size ADD VALUE 'large';
	 CREATE TYPE region AS ENUM ('north');
	 ALTER TABLE branch ADD region region DEFAULT 'north', ALTER name TYPE varchar(40);
	 ALTER TABLE account ALTER balance TYPE numeric(20, 2);
	 CREATE TABLE teller (id int PRIMARY KEY, branch int REFERENCES branch);
	 INSERT INTO teller VALUES (1, 1);
	 UPDATE branch SET size = 'large';
	 UPDATE account SET balance = 0.25");
$pub->sync;
$pub->sql('ALTER TABLE teller ADD name text; INSERT INTO teller VALUES (2, 2, 2)');
is_mended_by_itself($pub, $sub, qr/slot/, 'DDL that was lost in the gap');

$pub->sql('CREATE INDEX by_name ON teller (name)');
$pub->sync;
$pub->backlog(
	"$drop_slot;
	 ALTER TABLE teller RENAME TO clerk;
	 ALTER TABLE branch DROP code;
	 ALTER TABLE branch RENAME name TO town;
	 CREATE INDEX by_town ON branch (town);
	 INSERT INTO branch (id, town) VALUES (3, 'Milford')");
$pub->sync;
$pub->sql("INSERT INTO clerk VALUES (3, 3, 'new'); UPDATE clerk SET name = 'x'");
$pub->sync;
$pub->sql("DROP INDEX by_town, by_name");
$pub->sync;
my $rows = 'SELECT * FROM clerk ORDER BY id; SELECT id, town FROM branch ORDER BY id';
is($sub->sql($rows), $pub->sql($rows),
	'tables and columns that were renamed or dropped in the gap');
$sub->sql(' ALTER TABLE branch DROP code, DROP name');

$pub->pause_subscription;
$pub->sql("ALTER TABLE clerk ADD hired date DEFAULT 'epoch'");
$pub->call('reinitialize', 's');
$pub->call('resume_subscription', 's');
is_mended($pub, $sub, 'DDL that is still queued at a reinitialization');

$pub->sql("SELECT replicate.alter_subscription('s', apply_delay => '1 hour')");
$pub->backlog("$drop_slot; TRUNCATE journal");
stops_with($pub, qr/slot/, 'a delayed subscription');
like($pub->sql($command{status}), qr/^stopped\|.*reinitialize/s, 'the hint is to reinitialize');
like($pub->error($pub->sync_call), qr/slot/, 'wait_for_sync gives the cause');
$pub->call('resume_subscription', 's');
isnt($pub->error($pub->sync_call), '', 'resuming does not hide it');
isnt($sub->sql('SELECT count(*) FROM journal'), 0, 'what the delay keeps away has not arrived');
$pub->sql($pub->status('hint'));
is_mended($pub, $sub, 'the hint mends it');

done_testing();
