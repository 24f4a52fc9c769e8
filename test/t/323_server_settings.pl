# Unusual server-wide settings on all sides change nothing.
use strict;
use warnings FATAL => 'all';

use Replicate::Distributor;
use Replicate::Pull;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

my @timeouts =
  qw(statement_timeout lock_timeout idle_in_transaction_session_timeout idle_session_timeout);
push @timeouts, 'transaction_timeout' if `pg_config --version` !~ / 1[56]/;
my @unusual = (
	(map { "$_ = 3s" } @timeouts),
	'default_transaction_isolation = serializable',
	'default_transaction_read_only = on',
	'row_security = off',
	'standard_conforming_strings = off',
	'escape_string_warning = off',
	'array_nulls = off',
	'transform_null_equals = on',
	'bytea_output = escape',
	'extra_float_digits = -10',
	'xmloption = document',
	'quote_all_identifiers = on',
	"search_path = 'odd, pg_catalog'");

# "IST" is read as Israel's time.
my $publisher = start_publisher(
	'publisher', @unusual,
	"DateStyle = 'SQL, DMY'",
	'IntervalStyle = sql_standard',
	"TimeZone = 'Asia/Kolkata'");
my $subscriber = start_publisher(
	'subscriber', @unusual,
	"DateStyle = 'Postgres, MDY'",
	'IntervalStyle = iso_8601',
	"TimeZone = 'Asia/Shanghai'");

# As a user would, the test's own sessions lift only what would keep them from working.
local $ENV{PGOPTIONS} = join ' ', map { "-c $_=0" } @timeouts, 'default_transaction_read_only';

my $schema = q{
	CREATE SCHEMA odd;
	CREATE TYPE mood AS ENUM ('calm', E'back\\\\slash');
	CREATE TABLE item (
		id int PRIMARY KEY, day date DEFAULT '2001-02-03', at timestamptz DEFAULT '2001-02-03 04:05+00',
		span interval DEFAULT '-1 day +2 hours', ratio float8 DEFAULT 1 / 3::float8,
		data bytea DEFAULT E'\\\\x5c00ff', note text DEFAULT E'a\\\\b''c' CHECK (note <> E'\\\\'),
		tags text[] DEFAULT ARRAY[NULL, 'NULL', E'\\\\'], days date[] DEFAULT ARRAY['2001-02-03'::date],
		ratios float8[] DEFAULT ARRAY[1 / 3::float8], spans interval[] DEFAULT ARRAY['-1 day -2 hours'::interval],
		page xml DEFAULT xmlparse(CONTENT 'a<b/>'), mood mood DEFAULT E'back\\\\slash');
	INSERT INTO item SELECT generate_series(1, 5);
};
my $changes = q{
	INSERT INTO item (id) SELECT max(id) + 1 FROM item;
	UPDATE item SET day = day + 1, note = note || E'\\\\' WHERE id = 1;
	DELETE FROM item WHERE id = 2;
};
my $ddl = q{
	ALTER TABLE item ADD since date DEFAULT '04/05/2006', ADD path text DEFAULT 'c:\\\\new',
		ADD made timestamptz DEFAULT now(), ADD gaps text[] DEFAULT '{NULL}';
	CREATE TABLE "Later" AS SELECT id, days, ratios FROM item;
	ALTER TABLE "Later" RENAME TO later;
	CREATE INDEX ON later (id) WHERE days <> '{04/05/2006}';
};

sub definitions
{
	my ($db) = @_;

	return $db->sql(
		q{SET DateStyle = ISO; SET IntervalStyle = postgres; SET TimeZone = UTC;
		  SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = 'item'::regclass ORDER BY adnum;
		  SELECT indexdef FROM pg_indexes WHERE schemaname = 'odd' ORDER BY 1});
}

# The calls are made in $admin.
sub does_main_job
{
	my ($pub, $admin, $sub, $name) = @_;
	my $is_equal = sub {
		$admin->sync;
		is_deeply(
			[ $sub->contents, definitions($sub) ],
			[ $pub->contents, definitions($pub) ],
			"$name: $_[0]");
	};
	my $differences = "SELECT sum(missing + extra + different) FROM replicate.validate('s')";

	$is_equal->('the first copy');
	$pub->sql($changes . $ddl);
	$is_equal->('changes and DDL');
	is($admin->sql($differences), 0, "$name: validation finds nothing");

	$sub->sql('UPDATE item SET ratio = ratio + 1e-15 WHERE id = 3; DELETE FROM item WHERE id = 4');
	is($admin->sql($differences), 2, "$name: validation finds drift");
	$admin->sql(
		"SELECT FROM replicate.resync('s', tables => '{odd.item}', condition => 'day < ''2001-02-04''')"
	);
	$is_equal->('resync');

	$admin->pause_subscription;
	$pub->sql('INSERT INTO item (id) VALUES (100)');
	my $lsn = wait_until('the transaction',
		sub { $admin->sql("SELECT lsn FROM replicate.pending_transactions('s')") });
	$admin->sql("SELECT replicate.skip_transaction('s', '$lsn', '{odd.item}')");
	$admin->call('resume_subscription', 's');
	$admin->sync;
	is($admin->sql("SELECT inserted FROM replicate.apply_skipped('s')"),
		1, "$name: a skip is made good");
	$is_equal->('apply_skipped');
	return;
}

my ($pub, $sub) = database_pair($publisher, $subscriber, 'pushed', $schema);
$pub->publish;
$pub->subscribe($sub);
does_main_job($pub, $pub, $sub, 'push');

# Some of the extension's script is parsed when it is installed.
my $plain = Replicate::Database->create($publisher, 'plain');
my $installed = q{
	SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'replicate'::regnamespace AND prosqlbody IS NOT NULL
	UNION ALL SELECT definition FROM pg_views WHERE schemaname = 'replicate'
	UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
	UNION ALL SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'replicate'::regnamespace
	UNION ALL SELECT concat(relname, relacl, relrowsecurity) FROM pg_class WHERE relnamespace = 'replicate'::regnamespace
	ORDER BY 1};
$plain->sql(
	q{SET standard_conforming_strings = on; SET array_nulls = on; SET transform_null_equals = off;
	  SET quote_all_identifiers = off; SET DateStyle = 'ISO, MDY'; CREATE EXTENSION replicate});
is_deeply(map({ [ split /\n/, $_->sql($installed) ] } $pub, $plain),
	'the extension is installed as ever');

# This agent waits past all timeouts during the next scenario.
my $holder = $sub->session('BEGIN; LOCK item');
$pub->sql('INSERT INTO item (id) VALUES (200)');
my $blocked = $sub->blocked_pid;

my ($source, $puller) = pull_pair($publisher, $subscriber, 'pulled', $schema);
$source->publish;
pull($puller, $source);
does_main_job($source, $puller, $puller, 'pull');
drop_pair($source, $puller);

$sub->wait_for("SELECT now() - query_start > '4 s' FROM pg_stat_activity WHERE pid = $blocked");
$holder->quit;
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'an agent outwaits the timeouts');
retire($pub);

my $remote = writable($publisher, 'remote', $schema);
my $target = Replicate::Database->create($publisher, 'target');
$remote->publish;
my $dist = distribute($subscriber, $remote);
$dist->subscribe($target);
does_main_job($remote, $dist, $target, 'distributor');
disband($remote, $dist);

my ($hub, $site) =
  hub_and_sites($publisher, 'hub', $schema, {}, [ $subscriber, updates => 'queued' ]);
apart([$hub], $site => $changes, $hub => "UPDATE item SET note = 'hub' WHERE id = 1; $ddl");
agree([ $hub, $site ], 'SELECT count(*), max(id) FROM item', '5|6', 'queued updating');
is(conflicts_of($hub, 'count(*) OVER ()'), 1, 'with the one conflict that there was');
retire($site, $hub);

my @peers = mesh('peer', $schema, $publisher, $subscriber);
$peers[1]->sql($changes);
settle(@peers);
$peers[0]->sql($ddl);
agree(\@peers, 'SELECT count(*), max(id) FROM item', '5|6', 'peers');

done_testing();
