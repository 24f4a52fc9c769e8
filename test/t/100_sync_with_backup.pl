# Under sync_with_backup, nothing reaches a subscriber before the publisher's backups hold it.

use strict;
use warnings FATAL => 'all';

use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();
my %command = runbook('Subscribers must never be ahead', qw(enable completed));
my ($pub, $sub) = database_pair($publisher, $subscriber, 'by_hand', $BANK);

sub awaits_backup
{
	return $pub->wait_for("SELECT bool_or(waiting_for LIKE 'a backup%') FROM replicate.status");
}

sub complete_backup
{
	my ($lsn) = @_;
	$lsn //= $pub->sql('SELECT pg_current_wal_insert_lsn()');
	return $pub->sql($command{completed} =~ s{2/5A3C2F8}{$lsn}r);
}

sub back_up_until
{
	my ($db, $query) = @_;
	return wait_until(
		sub { "$query; the status is " . $pub->status('*') },
		sub { complete_backup(); $db->sql($query) eq 't' });
}

$pub->publish;
$pub->sql($command{enable});
my $load = start_load($pub);
$pub->subscribe($sub);
awaits_backup();
is($sub->sql("SELECT to_regclass('account')"), '', 'the first copy waits for a backup');
$pub->sql('ALTER TABLE branch ADD note text');
pass('but does not hold up DDL until then');
back_up_until($pub, "SELECT state = 'replicating' FROM replicate.status");

$pub->stop_pgbench($load);
my ($rows, $lsn) = split /\|/,
  $pub->sql('SELECT count(*), pg_current_wal_insert_lsn() FROM ledger');
$load = start_load($pub);
fill_queue($pub, 6);
complete_backup($lsn);
$sub->wait_for("SELECT count(*) >= $rows FROM ledger");
awaits_backup();
is($sub->sql('SELECT count(*), (SELECT count(*) FROM filler) FROM ledger'),
	"$rows|0", 'delivery goes exactly as far as the backup');
like(
	$pub->error("SELECT replicate.wait_for_sync('s', '0.2 s')"),
	qr/waits for a backup/,
	'wait_for_sync names the wait');
$pub->stop_pgbench($load);
complete_backup();
catches_up($pub, $sub, 'the next backup lets the rest through');

$pub->sql("SELECT replicate.alter_article('p', 'filler', row_filter => 'id = 1')");
awaits_backup();
back_up_until($pub, "SELECT state = 'replicating' FROM replicate.status");
is($sub->sql('SELECT count(*) FROM filler'),
	1, 'a table that is loaded later waits in the same way');
$pub->sql('DELETE FROM filler WHERE id > 1');
complete_backup();
$pub->sync;

for my $bad ('NULL', "'FFFF/0'")
{
	fails_with(
		$pub,
		"SELECT replicate.backup_completed($bad)",
		'not a position',
		'pg_backup_stop', "backup_completed($bad)");
}

$sub->sql("UPDATE branch SET name = 'drift'");
$pub->sql("UPDATE branch SET name = 'unsaved' WHERE id = 1");
my ($resynced, $pid) = in_background($pub, resync_call("tables => '{branch}'"));
$pub->wait_for("SELECT wait_event_type = 'Extension' FROM pg_stat_activity WHERE pid = $pid");
awaits_backup();
is($sub->sql('SELECT name FROM branch WHERE id = 1'), 'drift', 'a resync waits');
complete_backup();
is($resynced->(), 'branch 0 0 1', 'until the backup');

# The update lacks the large value, which a repair takes from the row as it is now.
$pub->sql(
	"UPDATE branch SET note = (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 500) g)"
);
complete_backup();
$pub->sync;
$sub->sql('DELETE FROM branch WHERE id = 1');
$lsn =
  $pub->sql("UPDATE branch SET name = 'saved' WHERE id = 1; SELECT pg_current_wal_insert_lsn()");
$pub->sql("UPDATE branch SET note = 'unsaved' || note WHERE id = 1");
complete_backup($lsn);
$pub->wait_for(
	"SELECT substring(waiting_for FROM 'a backup.* (.*)')::pg_lsn > '$lsn' FROM replicate.status");
is($sub->sql('SELECT count(*) FROM branch WHERE id = 1'),
	0, 'a repair that borrows a newer value waits');
back_up_until($sub, 'SELECT count(*) = 1 FROM branch WHERE id = 1');
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'until the backup');
retire($pub);

($pub, $sub) = database_pair($publisher, $subscriber, 'joined', $BANK);
$pub->sql(
	"INSERT INTO ledger (account) VALUES (1), (2);
	 SELECT replicate.create_publication('p', tables => '{}');
	 SELECT replicate.add_article('p', 'account', row_filter => 'balance > 0');
	 SELECT replicate.add_article('p', 'ledger', join_filter => 'ledger.account = account.id')");
$pub->subscribe($sub);
$pub->sync;
$pub->pause_subscription;
$pub->sql($command{enable});
$lsn = $pub->sql('UPDATE account SET balance = 1 WHERE id = 1; SELECT pg_current_wal_insert_lsn()');
$pub->sql('INSERT INTO ledger (account) VALUES (1)');
complete_backup($lsn);
$pub->call('resume_subscription', 's');
awaits_backup();
is(ledger_rows($sub), 0, "a join filter does not bring a parent's children early");
back_up_until($sub, 'SELECT count(*) = 2 FROM ledger');
retire($pub);

# With the archiver, losing the publisher and its unarchived WAL stops no subscriber.
$publisher->append_conf('postgresql.conf', join "\n", archiving());
$publisher->restart;
($pub, $sub) = database_pair($publisher, $subscriber, 'archived', $BANK);
$pub->sql("SELECT replicate.create_publication('p', sync_with_backup => true)");
$pub->subscribe($sub);
$pub->sync;
pass('a first copy has its WAL archived at once');
$load = start_load($pub);
awaits_backup();
is(ledger_rows($sub), 0, 'changes wait for the archiver');
$publisher->backup('base');
$sub->wait_for('SELECT count(*) > 0 FROM ledger');
more_rows($pub);
$rows = ledger_rows($pub);
archive_now($pub);
$sub->wait_for("SELECT count(*) >= $rows FROM ledger");
more_rows($pub);
$rows = ledger_rows($pub);
recover($publisher, 'base');
$pub->stop_pgbench($load);
cmp_ok(ledger_rows($pub), '<', $rows, 'the publisher has lost transactions');
cmp_ok(ledger_rows($sub), '<=', ledger_rows($pub), 'which the subscriber never had');
$pub->call('adopt');
archive_now($pub);
is_mended_by_itself($pub, $sub, qr/slot/, 'so it goes on');

done_testing();
