# A subscriber that is restored from a backup catches up from the queue, or is mended.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'replicate.queue_history_size = 0');
my $subscriber = start_subscriber();
my %command = runbook('A subscriber is restored', qw(keep oldest));
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');
my $dump = PostgreSQL::Test::Utils::tempdir . '/dump';

sub reaches_back_to
{
	my ($time) = @_;
	my ($oldest) = split /\|/, $pub->sql($command{oldest});
	return $pub->sql("SELECT '$oldest'::timestamptz <= '$time'");
}

$pub->sql($command{keep});
my $load = start_load($pub);
my $taken_at = $pub->sql('SELECT now()');
$subscriber->backup('early');
$sub->start('pg_dump', '--format=custom', "--file=$dump")->finish or die 'pg_dump failed';
fill_queue($pub, 2);
$pub->sql('ALTER TABLE branch ADD opened date; CREATE TABLE later AS SELECT 1 AS id');
$pub->wait_for('SELECT count(*) > 0 FROM replicate.queue_segments WHERE released_at IS NOT NULL');
is(reaches_back_to($taken_at), 't', 'min_retention keeps what the size of the history would not');

restore($subscriber, 'early');
more_rows($sub);
$pub->stop_pgbench($load);
catches_up($pub, $sub, 'a physical backup catches up, with the DDL since');

$load = start_load($pub);
$subscriber->safe_psql('postgres', 'DROP DATABASE bank (FORCE); CREATE DATABASE bank');
$pub->wait_for("SELECT last_error LIKE '%being restored%' FROM replicate.status");
is($sub->sql("SELECT to_regnamespace('replicate')"), '',
	'an empty database is left to its restore');
like($pub->status('state, hint'), qr/^retrying\|.*reinitialize/, 'which is waited for');
ok($sub->start('pg_restore', '--exit-on-error', $dump, '--dbname')->finish, 'the dump is restored');
more_rows($sub);
$pub->stop_pgbench($load);
catches_up($pub, $sub, 'a dump catches up');

# Restored in place, with nothing to send, the agent keeps its connection.
$sub->start('pg_dump', '--format=custom', "--file=$dump")->finish or die 'pg_dump failed';
$pub->stop_pgbench(start_load($pub));
$pub->sync;
ok($sub->start('pg_restore', '--exit-on-error', '--clean', $dump, '--dbname')->finish,
	'a dump is restored in place');
catches_up($pub, $sub, 'which wait_for_sync does not overlook');

$sub->sql('DROP SCHEMA replicate CASCADE');
$pub->sql('DELETE FROM journal');
$pub->wait_for("SELECT last_error LIKE '%being restored%' FROM replicate.status");
$sub->start('pg_restore', '--clean', '--if-exists', $dump, '--dbname')->finish
  or die 'pg_restore failed';
catches_up($pub, $sub, 'tables that are missing meanwhile do not stop the subscription');

$load = start_load($pub);
$pub->sql("SELECT replicate.alter_publication('p', min_retention => '0')");
wait_for_small_queue($pub);
is(reaches_back_to($taken_at), 'f', 'the view shows when a backup has become too old');
restore($subscriber, 'early');
more_rows($sub);
$pub->stop_pgbench($load);
is_mended_by_itself($pub, $sub, qr/older than the history/, 'such a backup is mended');

# Neither of these moves the position.
$sub->sql("UPDATE branch SET name = 'drift' WHERE id = 1");
$subscriber->backup('drifted');
is(resync($pub), 'branch 0 0 1', 'a resync');
restore($subscriber, 'drifted');
is_mended_by_itself($pub, $sub, qr/before a resync/, 'is made again after a restore has undone it');

$sub->sql("UPDATE account SET balance = -1 WHERE id = 1");
$subscriber->backup('drifted_again');
$pub->call('reinitialize', 's');
$pub->sync;
restore($subscriber, 'drifted_again');
is_mended_by_itself($pub, $sub, qr/started over/, 'and so is a reinitialization');

for my $option ("min_retention => '-1 s'", "max_retention => '0'", "max_retention => '200 years'")
{
	fails_with(
		$pub,
		"SELECT replicate.alter_publication('p', $option)",
		'must be between',
		'interval', $option);
}
fails_with(
	$pub,
	"SELECT replicate.create_publication('q', kind => 'snapshot', sync_with_backup => true)",
	'snapshot publication',
	'Leave', 'a snapshot publication has no queue');

done_testing();
