# What cannot have several writers is refused, and leaves nothing behind.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Replicate::Writers;
use Test::More;

my $server = start_publisher;
my $hub = writable(
	$server, 'hub', q{
	CREATE TABLE item (id int PRIMARY KEY, note text, n int);
	CREATE TABLE loose (n int);
	CREATE TABLE label (name text PRIMARY KEY);
	CREATE TABLE late (id int PRIMARY KEY, n int UNIQUE DEFERRABLE);
	CREATE FUNCTION other_type(int) RETURNS int LANGUAGE sql RETURN 1;
	CREATE ROLE clerk LOGIN;
});
my $site = writable($server, 'site');
my $bare = Replicate::Database->create($server, 'bare');
my ($dsn, $bare_dsn) = map { $_->dsn } $site, $bare;

$hub->sql(
	q{SELECT replicate.create_publication(kind, tables => '{item, label}', kind => kind)
	    FROM unnest('{transactional, merge, peer}'::text[]) kind;
	  SELECT replicate.create_publication('keyless', tables => '{loose}');
	  SELECT replicate.create_publication('narrow', tables => '{}');
	  SELECT replicate.add_article('narrow', 'item', columns => '{id, note}')});

my @refusals = (
	[
		"create_publication('p', kind => 'merge', tables => '{loose}')",
		qr/loose .* no primary key/, qr/Give/
	],
	[
		"create_publication('p', kind => 'peer', tables => '{late}')",
		qr/deferrable key/, qr/ordinary/
	],
	[
		"create_publication('p', kind => 'peer', tables => '{}', replicate_ddl => false)",
		qr/replicate_ddl/, qr/Leave/
	],
	[ "add_article('merge', 'loose')", qr/no primary key/, qr/Give/ ],
	[
		"create_subscription('s', 'keyless', '$dsn', updates => 'queued')",
		qr/no primary key/, qr/Give/
	],
	[
		"create_subscription('s', 'narrow', '$dsn', updates => 'queued')",
		qr/column list/, qr/Leave/
	],
	[ "alter_article('peer', 'item', row_filter => 'n > 0')", qr/row filter/, qr/Leave/ ],

	[ "alter_publication('peer', resolver => 'priority')", qr/does not fit a peer/, qr/merge/ ],
	[
		"alter_publication('transactional', resolver => 'last')",
		qr/does not fit a transactional/, qr/merge/
	],
	[ "alter_publication('transactional', tracking => 'column')", qr/column tracking/, qr/merge/ ],
	[ "alter_publication('merge', tracking => 'cell')", qr/tracking/, qr/column/ ],
	[ "alter_publication('merge', resolver => 'nonsense')", qr/nonsense/, qr/./ ],
	[
		"alter_publication('merge', resolver => 'other_type(int)')",
		qr/invalid value for resolver/, qr/jsonb/
	],
	[
		"alter_article('merge', 'item', resolver => 'additive(note)')",
		qr/note .* cannot be added up/, qr/number/
	],
	[
		"alter_article('merge', 'item', resolver => 'additive(id)')",
		qr/id .* cannot be added up/, qr/key/
	],
	[
		"alter_article('merge', 'label', resolver => 'additive')",
		qr/no column that can be added/, qr/number/
	],

	[
		"create_subscription('s', 'merge', '$bare_dsn')",
		qr/does not have the extension/,
		qr/CREATE EXTENSION/
	],
	[ "add_peer('peer', 's', '$bare_dsn')", qr/does not have the extension/, qr/CREATE EXTENSION/ ],
	[ "add_peer('merge', 's', '$dsn')", qr/not for peers/, qr/kind/ ],
	[ "drop_peer('peer', 's')", qr/has no peer/, qr/replicate.nodes/ ],
	[
		"create_subscription('s', 'merge', '$dsn', publisher_dsn => '$bare_dsn')",
		qr/another database/,
		qr/publisher_dsn/
	],
	[
		"create_subscription('s', 'merge', '$dsn', publisher_dsn => '$dsn dbname=none')",
		qr/cannot connect back/,
		qr/publisher_dsn/
	],
	[
		"create_subscription('s', 'transactional', '$dsn', updates => 'later')", qr/updates/,
		qr/queued/
	],
	[
		"create_subscription('s', 'transactional', '$dsn', updates => 'immediate')",
		qr/prepared transactions/,
		qr/max_prepared/
	],
	[
		"create_subscription('s', 'transactional', '$dsn', updates => 'queued', priority => 1)",
		qr/priority/, qr/Leave/
	],
	[
		"create_subscription('s', 'merge', '$dsn', updates => 'immediate')",
		qr/work apart/, qr/Leave/
	],
	[
		"create_subscription('s', 'merge', '$dsn', on_conflict => 'stop')", qr/on_conflict/,
		qr/Leave/
	],
	[
		"create_subscription('s', 'peer', '$dsn', updates => 'queued')",
		qr/does not apply/, qr/add_peer/
	],
	[ q{row_lineage('item', '{"id": 1}')}, qr/has no versions/, qr/merge and peer/ ]);
fails_with($hub, "SELECT replicate.$_->[0]", $_->[1], $_->[2], $_->[0] =~ s/port=\S+ host=\S+ //gr)
  for @refusals;

$hub->sql("SELECT replicate.grant_publication('merge', 'clerk')");
fails_with(
	$site,
	"SELECT replicate.create_pull_subscription('s', 'merge', '" . $hub->dsn . " user=clerk')",
	qr/permission denied to write/,
	qr/superuser/, 'a grant to pull is none to write');

my $traces =
  'SELECT (SELECT count(*) FROM replicate.subscriptions), (SELECT count(*) FROM replicate.nodes),
	(SELECT count(*) FROM replicate.writer_triggers)';
is($_->sql($traces), '0|0|0', "nothing is left in $_->{name}") for $hub, $site;

$hub->sql("SELECT replicate.create_subscription('s', 'merge', '$dsn', schedule => '0')");
$hub->sync;
fails_with(
	$hub,
	"SELECT replicate.prepare_upgrade()",
	qr/has several writers/,
	qr/updates/, 'an upgrade');
fails_with(
	$site,
	"SELECT replicate.drop_article('s_upload', 'item')",
	qr/follows those of its publisher/,
	qr/there/, 'articles of a site');
$hub->sql("CREATE ROLE stranger SUPERUSER LOGIN PASSWORD 'secret'");
unlink $server->data_dir . '/pg_hba.conf';
$server->append_conf('pg_hba.conf', "local all stranger scram-sha-256\nlocal all all trust");
$server->restart;
$hub->sql(
	'GRANT EXECUTE ON FUNCTION replicate.alter_subscription, replicate.drop_peer TO clerk; GRANT pg_read_all_data TO clerk'
);
fails_with(
	$hub,
	"SET ROLE clerk; SELECT replicate.$_",
	qr/permission denied to/,
	qr/superuser/, "an operator's " . s/\(.*//r
) for "drop_peer('peer', 's')", "alter_subscription('s', updates => 'none')";
fails_with(
	$hub,
	"SET ROLE clerk; SELECT replicate.alter_subscription('s', dsn => '$bare_dsn user=stranger password=secret')",
	qr/permission denied to change the address/,
	qr/superuser/,
	'an operator cannot redirect a writer');
is( $site->sql(
		'GRANT pg_monitor TO clerk; SET ROLE clerk; SELECT count(*) FROM replicate.nodes, replicate.publications;
		SELECT count(*) FROM replicate.ranges'),
	"2\n0",
	'pg_monitor sees the nodes');
like(
	$site->error('SET ROLE clerk; SET replicate.receiving_from = 1'),
	qr/permission denied/,
	'only a superuser writes unstamped');

done_testing;
