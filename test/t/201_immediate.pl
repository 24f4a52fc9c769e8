# Subscribers whose writes commit together with the publisher.
use strict;
use warnings FATAL => 'all';

use Replicate::Drift;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

my $publisher = start_publisher('publisher', 'max_prepared_transactions = 5');
my $subscriber = start_publisher('subscriber');
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, note text, code text UNIQUE);
	INSERT INTO item SELECT generate_series(1, 5), 'old';
	CREATE TABLE part (id int PRIMARY KEY, item int REFERENCES item);
};
my $items = "SELECT string_agg(concat_ws(':', id, note), ' ' ORDER BY id) FROM item";
my @all = my ($hub, $site) =
  hub_and_sites($publisher, 'now', $schema, {}, [ $subscriber, updates => 'immediate' ]);

$site->sql(
	q{BEGIN;
	INSERT INTO item VALUES (6, 'new'), (7, 'gone'); DELETE FROM item WHERE id IN (5, 7);
	UPDATE item SET note = 'first' WHERE id = 1; UPDATE item SET id = 8, note = 'moved' WHERE id = 1;
	SAVEPOINT s; DELETE FROM item; ROLLBACK TO s;
	COMMIT;
	BEGIN; DELETE FROM item; ROLLBACK});
is( $hub->sql($items),
	'2:old 3:old 4:old 6:new 8:moved',
	'the publisher has a write when it returns');
$site->sql("UPDATE item SET note = '$_' WHERE id = 2") for qw(a b c);
agree(\@all, "$items WHERE id = 2", '2:c', 'a row can be written again at once');
$hub->sql("INSERT INTO item VALUES (7, 'hub')");
agree(\@all, "$items WHERE id = 7", '7:hub', 'a key that came and went takes rows');
$site->sql('DELETE FROM item WHERE id = 7');

$hub->call('pause_subscription', 'now1');
$hub->wait_for("SELECT state = 'paused' FROM replicate.status");
$hub->sql(
	"UPDATE item SET note = 'hub', code = 'taken' WHERE id = 3; DELETE FROM item WHERE id = 4");
fails_with(
	$site,
	"UPDATE item SET note = 'site' WHERE id IN (2, 3)",
	qr/"id": ?"?3.* is stale/,
	qr/Try again/, 'a stale row');
like(
	$site->error("INSERT INTO item VALUES (9, 'site', 'taken')"),
	qr/unique value/,
	'a value that is taken there');
like($site->error('INSERT INTO part VALUES (1, 4)'), qr/foreign key/,
	'a parent that is gone there');
$hub->call('resume_subscription', 'now1');
agree(\@all, $items, '2:c 3:hub 6:new 8:moved', 'a write that fails leaves nothing');

# Makes the commits of a server hang when they are durable, or lets them go on.
sub hold_commits
{
	my ($db, $names) = @_;

	$db->sql("ALTER SYSTEM SET synchronous_standby_names = '$names'; SELECT pg_reload_conf()");
	return if $names eq '';

	# The checkpointer has to hear of it first.
	$db->sql('CHECKPOINT');
	return;
}

my $id = 10;
for my $step ([ 'prepared', $hub, 0 ], [ 'committed on the subscriber', $site, 1 ])
{
	my ($when, $hanging, $survives) = @$step;

	for my $victim ($hub, $site)
	{
		my $name = $victim->{node}->name;

		$id++;
		hold_commits($hanging, 'nobody');
		my $writer = $site->start_sql("INSERT INTO item VALUES ($id, 'doubtful')");
		$hanging->wait_for(
			"SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'
			AND (query ~ 'PREPARE TRANSACTION' OR query ~ 'doubtful')", 1);
		$victim->{node}->stop('immediate');
		$writer->finish if $victim == $hanging;
		$victim->{node}->start;
		is($hub->sql('SELECT count(*) FROM pg_prepared_xacts'), 1, "$when: it is in doubt")
		  if $victim == $hub && $hanging == $site;
		hold_commits($hanging, '');
		$writer->finish if $victim != $hanging;
		agree(\@all,
			"SELECT count(*) FROM item WHERE id = $id; SELECT count(*) FROM pg_prepared_xacts",
			"$survives\n0", "the $name crashes when a transaction is $when");
	}
}

$publisher->stop('immediate');
fails_with(
	$site,
	"UPDATE item SET note = 'alone'",
	qr/cannot commit without the publisher/,
	qr/immediate_or_queued/, 'the publisher is down');
$publisher->start;
$hub->sql("SELECT replicate.alter_subscription('now1', updates => 'immediate_or_queued')");
agree(\@all, "$items WHERE id = 2", '2:c', 'that write is nowhere');

$publisher->stop('immediate');
$site->sql("UPDATE item SET note = 'queued' WHERE id = 2");
$site->call('pause_subscription', 'now1_upload');
$publisher->start;
$site->sql("UPDATE item SET note = note || ' too' WHERE id = 2");
$site->call('resume_subscription', 'now1_upload');
agree(\@all, "$items WHERE id = 2",
	'2:queued too', 'with the fallback, writes are queued, and none overtakes them');
$site->sql("UPDATE item SET note = 'direct' WHERE id = 2");
is($hub->sql("$items WHERE id = 2"), '2:direct', 'then they are immediate again');

hold_commits($site, 'nobody');
my $writer = $site->start_sql("UPDATE item SET note = 'doubtful' WHERE id = 2");
$site->wait_for(
	"SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ 'doubtful'", 1);
$publisher->stop('immediate');
hold_commits($site, '');
$writer->finish;
$site->sql("UPDATE item SET note = note || ' and queued' WHERE id = 2");
$publisher->start;
agree(
	\@all,
	"$items WHERE id = 2",
	'2:doubtful and queued',
	'a queued write follows one that was in doubt');

# The agent keeps its connection this time, and runs into the lock that only it can release.
hold_commits($site, 'nobody');
$writer = $site->start_sql(
	"UPDATE item SET note = 'doubtful' WHERE id = 2",
	"UPDATE item SET note = note || ' again' WHERE id = 2");
$site->wait_for(
	"SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ 'doubtful'", 1);
$publisher->safe_psql(
	'postgres', "ALTER DATABASE now ALLOW_CONNECTIONS false;
	SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
	 WHERE datname = 'now' AND query ~ 'PREPARE TRANSACTION'");
hold_commits($site, '');
$writer->finish;
$publisher->safe_psql('postgres', 'ALTER DATABASE now ALLOW_CONNECTIONS true');
agree(
	\@all,
	"$items WHERE id = 2; SELECT count(*) FROM pg_prepared_xacts",
	"2:doubtful again\n0",
	'a transaction in doubt does not block the agent that has to end it');
is(conflicts_of($hub, 'kind'), '', 'nothing has conflicted');

$site->sql('SET replicate.receiving_from = 1; DELETE FROM item WHERE id = 2');
is($hub->sql($_ =~ s/'s'/'$site->{name}'/r), 'item 1 0 0', 'a missing row is found, and mended')
  for drift_call(), resync_call();
agree(\@all, "$items WHERE id = 2", '2:doubtful again', 'without being sent back');

done_testing;
