# Unusual tables, roles and transactions under several writers, whose agents share a process.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Replicate::Writers;
use Test::More;

my $server = start_publisher(
	'server',
	'max_prepared_transactions = 5',
	'logical_decoding_work_mem = 64kB',
	'replicate.dedicated_agents = 0');
$server->safe_psql('postgres', 'CREATE ROLE clerk');
my $schema = q{
	GRANT CREATE ON SCHEMA public TO clerk;
	SET ROLE clerk;
	CREATE TYPE mood AS ENUM ('sad', 'glad');
	CREATE TABLE odd (n numeric, m mood, t text, f float8, a int[], j jsonb, p point, i interval DEFAULT '1 day',
		spare jsonb DEFAULT 'null', PRIMARY KEY (n, m, t, f, i));
	CREATE UNIQUE INDEX ON odd ((j ->> 'name')) WHERE n > 0;
	ALTER TABLE odd ENABLE ROW LEVEL SECURITY;
	CREATE TABLE parted (id int PRIMARY KEY, note text, spare int) PARTITION BY RANGE (id);
	CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10);
	CREATE TABLE high PARTITION OF parted FOR VALUES FROM (10) TO (20);
	CREATE TABLE bulk (id int PRIMARY KEY, note text);
	INSERT INTO parted VALUES (1, 'old'), (2, 'old');
	RESET ROLE;
};

for my $mode (qw(queued immediate peer))
{
	my @all = my ($first, $second) =
	  $mode eq 'peer'
	  ? mesh($mode, $schema, $server, $server)
	  : hub_and_sites($server, $mode, $schema, {}, [ $server, updates => $mode ]);

	my $settings = 'SET ROLE clerk; SET default_transaction_isolation = serializable;
		SET extra_float_digits = -5; SET search_path = public, pg_catalog;';

	$second->sql($settings
		  . q{INSERT INTO odd VALUES (1.0, 'sad', repeat('x', 500), 0, '{1}', '{"name": "a"}', '(0.123456789012,2)')}
	);

	my $version = $second->sql('SELECT xmin FROM odd');
	settle(@all);
	is($second->sql('SELECT xmin FROM odd'),
		$version, "$mode: a row that comes back as it was is not written again");
	$second->sql(
		$settings . q{
		UPDATE odd SET n = 1.00, f = '-0';
		UPDATE parted SET id = 11 WHERE id = 1;
		BEGIN;
		INSERT INTO bulk SELECT i, repeat('x', 60) FROM generate_series(1, 45000) i;
		SAVEPOINT s; DELETE FROM bulk WHERE id < 2000; ROLLBACK TO s;
		COMMIT});
	agree(
		\@all,
		'SELECT n, f, p FROM odd; SELECT id FROM high; SELECT count(*) FROM bulk',
		"1.00|-0|(0.123456789012,2)\n11\n45000",
		"$mode: odd keys, partitions and a large transaction");

	my $prepare =
	  "BEGIN; UPDATE parted SET note = 'prepared' WHERE id = 2; PREPARE TRANSACTION 'mine'";
	if ($mode eq 'immediate')
	{
		fails_with($second, $prepare, qr/cannot prepare/,
			qr/one phase/, "$mode: a prepared transaction");
		retire(@all);
		next;
	}
	$second->sql("$prepare; COMMIT PREPARED 'mine'");
	apart(
		\@all,
		$second =>
		  q{UPDATE odd SET a = '{2}', n = 1, i = '24 hours'; INSERT INTO parted VALUES (3, 'early', 1); DELETE FROM bulk WHERE id = 1},
		$first => q{SET ROLE clerk;
			UPDATE odd SET a = '{3}', n = 1.000;
			ALTER TABLE parted DROP spare; ALTER TABLE parted ALTER note TYPE varchar; ALTER TABLE low RENAME TO lower;
			CREATE TABLE top PARTITION OF parted FOR VALUES FROM (20) TO (30);
			DROP TABLE bulk});
	settle(@all);
	$second->sql("INSERT INTO parted VALUES (21, 'late')");
	agree(
		\@all,
		"SELECT a FROM odd; SELECT string_agg(note, ' ' ORDER BY id) FROM parted",
		"{3}\nprepared early old late",
		"$mode: changes that have crossed DDL");
	$first->sql(
		"SELECT replicate.resolve_conflict(min(id)) FROM replicate.conflicts WHERE table_name ~ 'odd'"
	);
	is($first->sql("SELECT a, spare = 'null' FROM odd"),
		'{2}|t', "$mode: resolve_conflict keeps a JSON null");
	retire(@all);
}

my @all = my ($hub, $site) = hub_and_sites(
	$server, 'later',
	'CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (1); CREATE SEQUENCE wide;
	 CREATE TABLE extra (id int PRIMARY KEY DEFAULT nextval($$wide$$))',
	{ tables => '{item}' }, [$server]);
$hub->sql("SELECT replicate.alter_subscription('later1', updates => 'queued')");
$hub->sql(
	"INSERT INTO extra DEFAULT VALUES; SELECT replicate.add_article('p', 'extra'); ALTER TABLE item ADD n serial"
);
settle($hub);
$_->sql('INSERT INTO extra DEFAULT VALUES; INSERT INTO item SELECT max(id) + 1 FROM extra')
  for $site;
$hub->sql('INSERT INTO extra DEFAULT VALUES');
agree(
	\@all, 'SELECT count(*) FROM extra; SELECT count(DISTINCT n) FROM item',
	"3\n2", 'a subscriber begins to write, also to a table and a serial column that are added');
$hub->call('drop_article', 'p', 'extra');
settle($hub);
$site->sql('TRUNCATE extra');
is($hub->sql('SELECT count(*) FROM extra'),
	3, 'a table that is dropped from the publication is its own');

done_testing;
