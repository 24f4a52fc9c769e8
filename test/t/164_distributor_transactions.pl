# Open, prepared and compound transactions beside a remote distributor, and its dump and upgrade.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Distributor;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', 'max_prepared_transactions = 2');
my $distributor = start_distributor('distributor', 'wal_level = logical');
my $subscriber = start_subscriber();
my ($pub, $dist, $sub) = distributed_trio([ $publisher, $distributor, $subscriber ], 'shop');

$sub->sql("INSERT INTO item VALUES (50, 'only here')");
my $bring_back = resync_call("direction => 'to_publisher'");
fails_with($dist, "BEGIN; $bring_back; " . resync_call(),
	'has written', 'Commit first', 'a resync cannot follow one that has written on the publisher');
fails_with(
	$dist,
	"BEGIN; SELECT replicate.alter_publication('p', replicate_ddl => false); " . drift_call(),
	'changed replication',
	'Commit first', 'nor a comparison a change of options there');
is( $dist->sql('BEGIN; ' . drift_call() . "; $bring_back; COMMIT"),
	"item 0 1 0\nitem 1 0 0",
	'but a resync can follow a comparison');

# The first phase is decoded before the second begins.
sub commit_in_two_phases
{
	my ($db, $deliverer, $sql) = @_;

	$db->sql("BEGIN; $sql; PREPARE TRANSACTION 'ddl'");
	$deliverer->sync;
	return $db->sql("COMMIT PREPARED 'ddl'");
}

my ($own, $own_copy) = replicated_pair($publisher, $subscriber, 'own');
for ([ $pub, $dist, $sub, 'remote' ], [ $own, $own, $own_copy, 'local' ])
{
	my ($db, $deliverer, $copy, $kind) = @$_;

	commit_in_two_phases($db, $deliverer, 'CREATE TABLE fresh (id serial PRIMARY KEY, v text)');
	$db->sql('INSERT INTO fresh (v) SELECT generate_series(1, 5)');
	$deliverer->sync;
	is( $copy->sql('SELECT count(*) FROM fresh; SELECT last_value FROM fresh_id_seq')
		  . drift($deliverer, "'{fresh}'"),
		"5\n5",
		"a $kind distributor follows DDL that commits in two phases");
}
$own->sql("SELECT replicate.alter_publication('p', replicate_ddl => false)");
$own_copy->sql('CREATE TABLE manual (id int PRIMARY KEY)');
commit_in_two_phases($own, $own,
	'CREATE TABLE manual (id int PRIMARY KEY); INSERT INTO manual VALUES (1)');
converges($own, $own_copy, 'also where DDL is not in the stream');

my $second = Replicate::Database->create($subscriber, 'second');
$pub->sql(
	q{
	CREATE TABLE note (id int PRIMARY KEY, v text);
	CREATE TEXT SEARCH CONFIGURATION mine (COPY = english);
	SELECT replicate.create_publication('brief', '{}');
	SELECT replicate.create_publication('cats', '{}');
	SELECT replicate.add_article('cats', 'note', row_filter => $$to_tsvector('public.mine', v) @@ 'cat'::tsquery$$);
	SELECT replicate.backup_completed(pg_current_wal_lsn())});
my $admin =
  $dist->session('SET client_min_messages = error; BEGIN; '
	  . $dist->subscribe_call($second, name => 'cats', publication => 'cats') . '; '
	  . $dist->subscribe_call($second, name => 'brief', publication => 'brief'));
$pub->sql("SELECT replicate.drop_publication('brief'); CREATE TABLE meanwhile AS SELECT 1 AS id");
$dist->sync;
is($sub->sql('TABLE meanwhile'),
	'1', 'an administrator\'s open transaction does not hold up capture');
$admin->query_safe('COMMIT');
$admin->quit;
like(
	$dist->sql("SELECT last_error FROM replicate.status WHERE subscription = 'brief'"),
	qr/has been dropped/,
	'and its subscription is told of a publication that has gone meanwhile');
$dist->call('drop_subscription', 'brief');

$dist->sync('cats');
$pub->sql("INSERT INTO note VALUES (1, 'cats'), (2, 'dogs')");
$dist->sync('cats');
is($second->sql('TABLE note'),
	'1|cats', 'a filter that names an object in a constant is left to the publisher');
$dist->call('drop_subscription', 'cats');

$dist->call('pause_capture');
$dist->wait_for(
	"SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'replicate queue writer'");
$pub->sql("SELECT replicate.add_article('cats', 'fresh')");
fails_with(
	$dist,
	$dist->subscribe_call($second, name => 'cats', publication => 'cats'),
	'latest publications',
	'resume_capture', 'nothing is subscribed to as it used to be');
$dist->call('resume_capture');

fails_with(
	$dist,
	"BEGIN; SELECT replicate.drop_subscription('s'); SELECT replicate.drop_publisher('source');
	 SELECT replicate.add_publisher('again', '${\ $pub->dsn}')",
	'has dropped it', 'Commit first', 'a publisher cannot be dropped and added at once');

my $puller = Replicate::Database->create($publisher, 'puller');
$puller->sql(
	"CREATE EXTENSION replicate; SELECT replicate.create_pull_subscription('pulled', 'p', '${\ $dist->dsn}')"
);
for ([ $dist, 'remote publishers' ], [ $puller, 'pull subscriptions' ])
{
	my ($db, $what) = @$_;
	command_checks_all(
		[ qw(pg_dump -v), $db->dsn ],
		0, [qr/dump complete/],
		[qr/$what.*left out of the dump/],
		"pg_dump warns that it leaves out $what");
}
$puller->call('drop_subscription', 'pulled');

# The distributor has a publication of its own too, and a backlog for the other.
$dist->sql(
	"CREATE TABLE memo (id int PRIMARY KEY); SELECT replicate.create_publication('memos', '{memo}')"
);
$dist->subscribe($second, name => 'memos', publication => 'memos');
$dist->sync($_) for qw(s memos);
$dist->pause_subscription;
$pub->sql("INSERT INTO item VALUES (60, 'queued')");
$dist->wait_for("SELECT pending_transactions = 1 FROM replicate.status WHERE subscription = 's'");
$dist->call('prepare_upgrade');
is($dist->sql('SELECT subscription, state FROM replicate.status ORDER BY 1'),
	"memos|stopped\ns|paused", 'prepare_upgrade makes dormant only what is local');
$distributor->stop;
$pub->sql("INSERT INTO item VALUES (61, 'in WAL')");

my $upgraded = PostgreSQL::Test::Cluster->new('upgraded');
$upgraded->init(extra => [qw(--encoding=UTF8 --no-locale)]);
$upgraded->append_conf('postgresql.conf',
	slurp_file('test/publisher.conf') . 'max_worker_processes = 20');
command_ok(
	[
		qw(env -C), $upgraded->basedir, qw(pg_upgrade --no-sync -s),
		PostgreSQL::Test::Utils::tempdir_short(),
		map({ ($_ => $upgraded->config_data('--bindir')) } qw(-b -B)),
		'-d' => $distributor->data_dir,
		'-D' => $upgraded->data_dir
	],
	'pg_upgrade takes a distributor');
$upgraded->start;
$dist->{node} = $upgraded;
$dist->sql(
	"SELECT replicate.adopt(), replicate.resume_subscription('s'); INSERT INTO memo VALUES (1)");
$dist->sync($_) for qw(s memos);
is_deeply(
	[
		$sub->contents,
		$second->sql('TABLE memo'),
		$dist->sql(
			"SELECT * FROM replicate.history WHERE subscription = 's' AND event = 'mending'")
	],
	[ $pub->contents, 1, '' ],
	'which goes on from its queue once it is adopted');

done_testing();
