# pg_dump and pg_upgrade keep a publisher's definitions.
# REPLICATE_OLD_INSTALL names an older PostgreSQL, with the extension, from which to upgrade.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Roles;
use Replicate::Test;
use Test::More;

sub new_publisher
{
	my ($name, @options) = @_;
	my $node = PostgreSQL::Test::Cluster->new($name, @options);

	$node->init(extra => [qw(--encoding=UTF8 --no-locale --data-checksums)]);
	$node->append_conf('postgresql.conf',
		slurp_file('test/publisher.conf') . 'log_statement = none');
	return $node;
}

my $old =
  new_publisher('old', map { (install_path => $_) } grep { $_ } $ENV{REPLICATE_OLD_INSTALL});
$old->start;
my $subscriber = start_publisher('subscriber');

# The dropped column shifts the attribute numbers in a dump, and no function or schema keeps its OID.
my ($pub, $sub) = database_pair(
	$old, $subscriber, 'bank', $LEDGER . q{
	CREATE SCHEMA "Odd one";
	CREATE FUNCTION "Odd one".is_even(int) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN $1 % 2 = 0;
	CREATE TABLE "Odd one".customer (gone int, id int PRIMARY KEY, region text, secret text, since date);
	CREATE TABLE "Odd one".purchase (gone int, id int PRIMARY KEY, customer int);
	CREATE TABLE "Odd one".journal (id int PRIMARY KEY);
	ALTER TABLE "Odd one".customer DROP gone;
	ALTER TABLE "Odd one".purchase DROP gone;
	CREATE VIEW "Odd one".newest AS SELECT max(id) FROM "Odd one".journal;
	CREATE PROCEDURE count_up(int) LANGUAGE sql AS 'UPDATE public.total SET entries = entries + $1';
	CREATE ROLE reader LOGIN IN ROLE pg_read_all_data;
});
my $branch = Replicate::Database->create($subscriber, 'branch');
$pub->sql(
	q{
	SELECT replicate.create_publication('p', schemas => '{public}', min_retention => '1 hour');
	SELECT replicate.add_article('p', 'count_up', replicate_execution => true);
	SELECT replicate.create_publication('q', tables => '{}', replicate_ddl => false);
	SET search_path = "Odd one";
	SELECT replicate.add_article('q', 'customer', columns => '{id, region}', target => 'public.client',
	    row_filter => $$region = replicate.parameter('region') AND is_even(id) AND since > '2001-02-03'$$);
	SELECT replicate.add_article('q', 'purchase', join_filter => 'purchase.customer = customer.id');
	SELECT replicate.add_article('q', 'journal', on_delete => 'ignore');
	SELECT replicate.add_article('q', 'newest');
	SELECT replicate.create_publication('nightly', tables => '{journal}', kind => 'snapshot');
});
$pub->subscribe($sub->dsn . ' password=hunter2', on_conflict => 'stop', validate_every => '1 day');
$pub->subscribe($branch, name => 'branch', publication => 'q', parameters => '{"region": "north"}');
$pub->sql('ALTER TABLE "Odd one".customer RENAME since TO joined');
$pub->sync($_) for qw(s branch);

sub definitions
{
	my ($db) = @_;

	return $db->sql(
		join '',
		map { "SELECT v FROM replicate.$_ v ORDER BY v::text;" }
		  qw(publications articles subscriptions));
}
my $defined = definitions($pub);

# Tests that a database delivers as defined, also under load and after DDL.
my $round = 0;

sub publishes
{
	my ($db, $name) = @_;
	my $writers = start_writers($db);

	is(definitions($db), $defined, "$name: the definitions are the same");
	$db->sync($_) for qw(s branch);
	$round++;
	$db->sql(
		qq{INSERT INTO "Odd one".customer SELECT $round * 100 + g, (ARRAY['north', 'south', 'east'])[g % 3 + 1],
		          'secret', date '2001-02-01' + g FROM generate_series(1, 30) g;
		   INSERT INTO "Odd one".purchase SELECT g, g FROM generate_series(${round}01, ${round}30) g;
		   CREATE TABLE later_$round AS SELECT 1 AS id; CALL count_up(3)});
	wait_for_writes($writers);
	stop_writers($writers);
	$db->sync($_) for qw(s branch);
	$defined = definitions($db);
	my $contents = $db->contents;
	delete @$contents{ grep { /Odd one/ } keys %$contents };
	is_deeply($sub->contents, $contents, "$name: the subscriber is equal");
	return is(
		$branch->sql(
			'SELECT * FROM client ORDER BY 1; SELECT id FROM "Odd one".purchase ORDER BY 1'),
		$db->sql(
			q{CREATE TEMP VIEW c AS SELECT id, region FROM "Odd one".customer
			   WHERE region = 'north' AND id % 2 = 0 AND joined > '2001-02-03';
			  SELECT * FROM c ORDER BY 1; SELECT id FROM c ORDER BY 1}),
		"$name: filters and column lists hold");
}

# A former publisher in the same cluster.
my ($former, $successor) = replicated_pair($old, $subscriber, 'former', $LEDGER);
$former->sql(runbook('switchover', ny1 => $former));

my $new = new_publisher('new');
my $folder = $new->basedir;
my @upgrade = (
	qw(env -C), $folder, qw(pg_upgrade --no-sync -s), PostgreSQL::Test::Utils::tempdir_short(),
	'-b' => $old->config_data('--bindir'),
	'-d' => $old->data_dir,
	'-B' => $new->config_data('--bindir'),
	'-D' => $new->data_dir);
$old->stop;
command_checks_all(\@upgrade, 1, [qr/prepare_upgrade\(\)/], [],
	'pg_upgrade refuses an unprepared publisher');
$old->start;

# pg_upgrade, with writes until the server stops.
my $writers = start_writers($pub);
wait_for_writes($writers);
$pub->sql(runbook('prepare'));
is($pub->sql($pub->slot_query('count(*)')), 0, 'prepare_upgrade drops the slot');
unlike(
	join(
		'',
		map { (($old->psql('bank', "SET ROLE reader; TABLE replicate.$_"))[1]) } split /\n/,
		$pub->sql(
			"SELECT relname FROM pg_class WHERE relnamespace = 'replicate'::regnamespace AND relname ~ 'dormant|dumped|subscri' AND relkind IN ('r', 'v')"
		)),
	qr/hunter2/,
	'those who may read all data see no dormant password');
$pub->sql(runbook('adopt'));
stop_writers($writers);
publishes($pub, 'called off');

$writers = start_writers($pub);
wait_for_writes($writers);
$_->sql(runbook('prepare')) for $pub, $former;
wait_for_writes($writers);
my ($committed) = stop_writers($writers);
$old->stop;

command_ok(\@upgrade, 'pg_upgrade succeeds');
$new->start;
($pub, $former) = map { Replicate::Database->new($new, $_) } qw(bank former);
stops_with($pub, qr/dormant/, 'until it is adopted');
$pub->sql(runbook('adopt'));
publishes($pub, 'upgraded');
is_deeply(lost_rows($sub, $committed), [], 'what was written after the drain has arrived');
like($pub->sql('SELECT dsn FROM replicate.subscription_settings'),
	qr/hunter2/, 'passwords are kept');

ok(!takes_writes($former), 'a fence outlasts the upgrade');
$former->sql(runbook('adopt'));
ok(!takes_writes($former), 'and adoption');
$successor->sql("SELECT replicate.alter_subscription('s', dsn => '${\ $former->dsn}')");
$successor->sql("INSERT INTO entry (tag) VALUES ('meanwhile')");
$successor->sync;
$successor->sql(runbook('switchover', ny1 => $successor));
$former->sql("INSERT INTO entry (tag) VALUES ('back')");
converges($former, $successor, 'the upgraded server becomes the publisher again');

# pg_dump, under load.
$writers = start_writers($pub);
wait_for_writes($writers);
$pub->start(qw(pg_dump -U reader -f), "$folder/plain.sql")->finish or die 'pg_dump failed';
$pub->start(qw(pg_dump -Fc --inserts -f), "$folder/custom")->finish or die 'pg_dump failed';
wait_for_writes($writers);
stop_writers($writers);
$pub->sync;
my $newer = $sub->contents;
unlike(
	slurp_file("$folder/plain.sql"),
	qr/hunter2|COPY replicate\.queue/,
	'a dump has no password or queue');

my ($copy, $restored) = map { Replicate::Database->create($new, $_) } qw(copy restored);
$copy->start(qw(psql -Xq -v ON_ERROR_STOP=1 -f), "$folder/plain.sql")->finish or die 'psql failed';
$restored->start(qw(pg_restore -e -j2), "$folder/custom", '-d')->finish or die 'pg_restore failed';
for my $db ($copy, $restored)
{
	is(definitions($db), $defined, "$db->{name}: the definitions are listed");
	like($db->status('state, hint'), qr/^stopped.*adopt\(\)/s, "$db->{name}: as dormant");
	$db->wait_for_no_trace;
}
is($copy->sql('CREATE ROLE nobody; SET ROLE nobody; TABLE replicate.dumped_definitions'),
	'', 'and are not public');
fails_with(
	$copy,
	"SELECT replicate.create_publication('p')",
	qr/"p" is dormant/,
	qr/adopt/, 'their names are taken');
$copy->sql('DROP FUNCTION "Odd one".is_even');
fails_with($copy, runbook('adopt'), qr/"q".*is_even/, qr/dormant_publications/,
	'a filter is never left out');
$copy->sql(runbook('discard'));
is(definitions($copy), '', 'the definitions can be discarded');

$restored->sql(runbook('adopt'));
$restored->sql(runbook('password', de1 => $sub));
stops_with($restored, qr/restored or rewound/, 'a subscriber that is ahead of the dump');
is_deeply($sub->contents, $newer, 'keeps its rows');
$restored->call('reinitialize', $_) for qw(s branch);
publishes($restored, 'restored');
$pub->sql("INSERT INTO entry (tag) VALUES ('stray')");
stops_with($pub, qr/adopted/, 'the original');
$pub->call('drop_subscription', 's');
$pub->wait_for('SELECT count(*) = 0 FROM replicate.dropped_subscriptions');
publishes($restored, 'after the original has dropped its subscription');

# The extension does not keep a database's owner from dumping it.
$new->safe_psql('postgres', 'CREATE ROLE owner LOGIN; CREATE DATABASE owned OWNER owner');
my $owned = Replicate::Database->new($new, 'owned');
$owned->sql('CREATE EXTENSION replicate');
$owned->publish;
command_checks_all(
	[ qw(pg_dump -v -U owner), $owned->dsn ],
	0, [qr/dump complete/],
	[qr/left out of the dump/],
	'an ordinary role dumps the rest');

done_testing();
