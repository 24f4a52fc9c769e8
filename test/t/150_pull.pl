# A pull subscription from its creation to its end, administered on the subscriber.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_puller();
my ($pub, $sub) = pull_pair($publisher, $subscriber, 'pull');
$pub->publish;

sub subscriptions
{
	return join ' ', map { $_->sql('SELECT count(*) FROM replicate.status') } $pub, $sub;
}

# Calls that cannot work, and calls that are taken back.
for my $case (
	[ 'an unknown publication', [ $pub, publication => 'q' ], qr/"q" does not exist/, qr/listed/ ],
	[ 'a bad option', [ $pub, on_conflict => 'shrug' ], qr/on_conflict/, qr/repair/ ],
	[ 'a bad connection string', ['nonsense'], qr/invalid connection string/, qr/host=/ ],
	[ 'an unknown database', [ $pub->dsn . 'x' ], qr/connect to the distributor/, qr/\S/ ],
	[
		'a database without the extension',
		[ $publisher->connstr('postgres') =~ s/'//gr ],
		qr/not a distributor/,
		qr/publication/
	],
	[
		'a local_dsn that leads elsewhere',
		[ $pub, local_dsn => 'dbname=postgres' ],
		qr/does not lead to this database/,
		qr/dbname/
	],
	[
		'a publisher_dsn of another database',
		[ $pub, publisher_dsn => $sub->dsn ],
		qr/does not serve the publisher/,
		qr/add_publisher/
	])
{
	my ($what, $arguments, $cause, $fix) = @$case;
	fails_with($sub, 'BEGIN; ' . pull_call(@$arguments), $cause, $fix, "$what fails in the call");
}
fails_with($pub, pull_call($pub), qr/itself/, qr/\S/, 'a database cannot pull from itself');

$sub->sql('CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (9)');
fails_with(
	$sub,
	'BEGIN; ' . pull_call($pub),
	qr/already has rows/,
	qr/nosync/, 'the tables are checked in the call');
fails_with($sub, 'BEGIN; TRUNCATE item; ' . pull_call($pub),
	qr/has locked/, qr/Commit/, 'which does not wait for its own locks');
$sub->sql('DROP TABLE item');

$sub->sql('BEGIN; ' . pull_call($pub) . '; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK');
$sub->sql('BEGIN; SAVEPOINT a; ' . pull_call($pub) . '; ROLLBACK TO a; COMMIT');
$sub->sql('BEGIN; ' . pull_call($pub) . "; SELECT replicate.drop_subscription('s'); COMMIT");
is(subscriptions(), '0 0', 'none of that leaves a subscription on either side');

# Delivery.
$sub->sql('BEGIN; '
	  . pull_call($pub, publisher_dsn => $pub->dsn . ' application_name=other')
	  . "; SELECT replicate.alter_subscription('s', on_conflict => 'stop'); COMMIT");
is($pub->sql('SELECT on_conflict, pulled_by = user FROM replicate.subscriptions'),
	'stop|t', 'the distributor has the subscription as soon as the call has committed');
pulls_all($pub, $sub, 'the first copy');
is($_->status('state, pending_transactions'), 'replicating|0', 'both sides show the status')
  for $pub, $sub;
fails_with($sub, pull_call($pub), qr/already exists/, qr/name/, 'a name is taken only once');

ok( $sub->wait_for(
		"SELECT xmax IN (xmin, '0') AND asked_at < now() - interval '1.5 s'
		        AND replicate.link_is_up(id) FROM replicate.pull_state"),
	'an idle link writes nothing');

$pub->sql(
	q{
	ALTER TABLE item ADD size int; CREATE TABLE bulk (id int PRIMARY KEY, filler text);
	INSERT INTO bulk SELECT g, repeat(md5(g::text), 20) FROM generate_series(1, 30000) g});
converges($pub, $sub, 'DDL, and a transaction that is larger than the window');
ok( $pub->wait_for(
		"SELECT bool_and(backend_xmin IS NULL) FROM pg_stat_activity
		  WHERE query LIKE 'CALL replicate.relay%'"),
	'the link holds no snapshot');
is($pub->sql("SELECT delivery_latency IS NOT NULL FROM replicate.trace('p', '1 min')"),
	't', 'trace');

# A session that is blocked with a full window leaves the link to the others.
my $lock = $sub->session('BEGIN; LOCK bulk');
$pub->sql('UPDATE bulk SET filler = upper(filler)');
ok(wait_for_reason($sub, qr/a lock on (public\.)?bulk/), 'the status names a lock, on both sides');
$lock->quit;

# Comparing and mending, from either side.
for my $side ($sub, $pub)
{
	$sub->sync;
	$sub->sql("UPDATE item SET note = 'wrong' WHERE id = 1; DELETE FROM bulk WHERE id > 20000");
	is($side->sql("SELECT table_name, missing, different FROM replicate.validate('s')"),
		"public.bulk|10000|0\npublic.item|0|1", 'validate');
	is($side->status('drift'), 10001, 'the status has its result');
	is( $side->sql(
			"SELECT key, subscriber_row ->> 'note' FROM replicate.diff('s', 'item', 'id < 3')"),
		'{"id": 1}|wrong',
		'diff');
	is($side->sql("SELECT sum(inserted), sum(updated) FROM replicate.resync('s')"),
		'10000|1', 'resync');
}
pulls_all($pub, $sub, 'the subscriber is mended');
fails_with($sub, "SELECT replicate.validate('s', '{absent}')",
	qr/absent/, qr/\S/, "the distributor's error arrives with its hint");
$sub->sql('DELETE FROM item WHERE id = 1');
fails_with($sub, "BEGIN; LOCK item IN SHARE MODE; SELECT replicate.resync('s', '{item}')",
	qr/has locked/, qr/Commit/, 'a call does not wait for its own locks');
$sub->call('resync', 's', '{item}');

# Pausing and skipping.
$sub->sql("BEGIN; SELECT replicate.pause_subscription('s'); ROLLBACK");
is($pub->status('state'), 'replicating', 'a pause can be rolled back');
$sub->call('pause_subscription', 's');
is($_->status('state'), 'paused', 'a pause shows on both sides') for $pub, $sub;
$pub->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE query = 'subscription s'");
$pub->sql("INSERT INTO item VALUES (4, 'skipped'); INSERT INTO item VALUES (5, 'kept')");
$sub->wait_for("SELECT count(*) = 2 FROM replicate.pending_transactions('s')");
my $lsn = $sub->sql("SELECT lsn FROM replicate.pending_transactions('s') LIMIT 1");
fails_with(
	$sub,
	"BEGIN; SELECT replicate.skip_transaction('s', '0/1')",
	qr/no pending transaction/,
	qr/pending_transactions/, 'a wrong skip fails in the call');
$sub->call('skip_transaction', 's', $lsn);
$sub->call('resume_subscription', 's');
$sub->sync;
is($sub->sql('SELECT array_agg(id) FROM item WHERE id > 3'), '{5}', 'skip_transaction');
is($sub->sql("SELECT inserted FROM replicate.apply_skipped('s')"), 1, 'apply_skipped');

# A conflict stops it, and it starts over.
$sub->sql("INSERT INTO item VALUES (6, 'local')");
$pub->sql("INSERT INTO item VALUES (6, 'six')");
fails_with($sub, $sub->sync_call, qr/stopped: conflict/, qr/resync/, 'wait_for_sync names a stop');
stops_with($sub, qr/insert_exists/, 'the status on the subscriber');
like(
	$sub->sql("SET ROLE pg_monitor; SELECT error_key, last_error, hint FROM replicate.status"),
	qr/^\|error \w+, whose text is withheld[^|]*\|$/,
	'shows pg_monitor no row');
$sub->call('reinitialize', 's');
pulls_all($pub, $sub, 'reinitialize');

fails_with(
	$pub,
	"SELECT replicate.alter_subscription('s', dsn => 'host=elsewhere')",
	qr/opens the connection/,
	qr/on the subscriber/,
	'the distributor has no dsn to change');

# The end.
$sub->sql("BEGIN; SELECT replicate.drop_subscription('s'); ROLLBACK");
is(subscriptions(), '1 1', 'a drop can be rolled back');
my $dropping =
  $sub->session("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT replicate.drop_subscription('s')");
$pub->sql('DELETE FROM item WHERE id = 6');
$sub->sync;
$dropping->query_safe('COMMIT');
$dropping->quit;
is(subscriptions(), '0 0', 'a drop ends it on both sides');
is($sub->sql('SELECT count(*) FROM replicate.subscriber_positions'), 0, 'and removes the position');
ok($sub->wait_for_no_trace, 'no worker is left');

# The rows that are there can be kept.
$sub->sql('DELETE FROM item WHERE id = 2');
pull($sub, $pub, init => 'nosync');
pulls_all($pub, $sub, "init => 'nosync'");

fails_with(
	$pub,
	"SELECT replicate.switchover('s', '" . $pub->dsn . "')",
	qr/pull subscription/,
	qr/push/, 'it cannot be reversed');

# The distributor's definitions are put to sleep, as for an upgrade or in a dump.
$pub->sql('CREATE ROLE branch');
$pub->call('grant_publication', 'p', 'branch');
$pub->call('prepare_upgrade');
stops_with($sub, qr/dormant/, 'a dormant subscription');
$pub->sql('SELECT replicate.adopt(); DELETE FROM item WHERE id = 3');
pulls_all($pub, $sub, 'goes on after adopt()');
is($pub->sql('SELECT role FROM replicate.grants'), 'branch', 'which brings the grants back too');

# So does a dump, which the subscriber can be pointed at.
my $dump = PostgreSQL::Test::Utils::tempdir . '/dump';
$pub->start('pg_dump', '--format=custom', "--file=$dump")->finish or die 'pg_dump failed';
$pub->sql('DROP EXTENSION replicate');
$pub = Replicate::Database->create($publisher, 'restored');
$pub->start('pg_restore', '--exit-on-error', $dump, '--dbname')->finish or die 'pg_restore failed';
$pub->sql("SELECT replicate.adopt(); UPDATE item SET note = 'restored' WHERE id = 1");
$sub->sql("SELECT replicate.alter_subscription('s', dsn => '" . $pub->dsn . "')");
pulls_all($pub, $sub, 'a distributor that is restored from a dump');

# The publisher changes roles with a push subscriber.
my $heir = Replicate::Database->create($publisher, 'heir');
$pub->subscribe($heir, name => 'heir');
$pub->sync('heir');
$pub->call('switchover', 'heir', $pub->dsn);
$pub = $heir;
$pub->sql("INSERT INTO item VALUES (7, 'after the switchover')");
$sub->sql("SELECT replicate.alter_subscription('s', dsn => '" . $pub->dsn . "')");
pulls_all($pub, $sub, 'a pull subscriber follows to the new publisher');
$pub->call('drop_subscription', 'heir');

$pub->call('drop_subscription', 's');
stops_with($sub, qr/dropped on the distributor/, 'a drop on the distributor');
$sub->call('drop_subscription', 's');
is(subscriptions(), '0 0', 'and the subscriber can then drop its half');

# A pull subscriber is promoted, and its publisher comes back as a subscriber.
my $lost = Replicate::Database->create($publisher, 'lost');
my $successor = Replicate::Database->create($publisher, 'successor');
$_->sql('CREATE EXTENSION replicate') for $lost, $successor;
$lost->sql('CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1)');
$lost->publish;
pull($successor, $lost);
$successor->sql("SELECT replicate.promote('s', 'p'); INSERT INTO item VALUES (2)");
$lost->sql('INSERT INTO item VALUES (3)');
stops_with($lost, qr/has been promoted/, 'the publisher of a promoted subscriber');
$successor->call('drop_subscription', 's');
$lost->call('drop_publication', 'p');
$successor->subscribe($lost, init => 'nosync');
$successor->sync;
is($lost->sql('SELECT array_agg(id ORDER BY id) FROM item'), '{1,2}', 'follows it from then on');

# Two encodings, one of which lacks a character that the status quotes.
$subscriber->safe_psql('postgres', "CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
my $latin = Replicate::Database->new($subscriber, 'latin');
$pub->sql(
	q{
	CREATE TABLE word (word text PRIMARY KEY); INSERT INTO word VALUES (chr(233));
	SELECT replicate.create_publication('words', '{word}')});
$latin->sql('CREATE EXTENSION replicate');
pull($latin, $pub, publication => 'words');
is($latin->sql('SELECT ascii(word), length(word) FROM word'), '233|1', 'text is converted');
$pub->sql('INSERT INTO word VALUES (chr(937))');
stops_with($latin, qr/"\?".*no equivalent/s, 'text that cannot be');

done_testing();
