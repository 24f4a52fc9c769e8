# In each mode, three nodes write the same few rows at random, through pauses and crashes.
use strict;
use warnings FATAL => 'all';

use IPC::Run;
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Replicate::Writers;
use Test::More;

seed_random;
my @servers = map { start_publisher("node$_", 'max_prepared_transactions = 10') } 1 .. 3;

# Each write has a token, and leaves a record of the one that it has replaced.
my $schema = q{
	CREATE TABLE item (id int PRIMARY KEY, code int UNIQUE, token uuid);
	CREATE TABLE writes (id bigserial PRIMARY KEY, node text DEFAULT current_database(), token uuid, replaced uuid);
	CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		IF TG_OP <> 'DELETE' THEN NEW.token := gen_random_uuid(); END IF;
		RETURN coalesce(NEW, OLD);
	END $$;
	CREATE TRIGGER note BEFORE INSERT OR UPDATE ON item FOR EACH ROW EXECUTE FUNCTION note();
	CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		INSERT INTO writes (token, replaced) VALUES (NEW.token, OLD.token);
		RETURN NULL;
	END $$;
	CREATE TRIGGER log AFTER INSERT OR UPDATE OR DELETE ON item FOR EACH ROW EXECUTE FUNCTION log();
	CREATE TABLE part (id int PRIMARY KEY, item int);
	CREATE TABLE total (id int PRIMARY KEY, n int);
	CREATE TABLE payment (id serial PRIMARY KEY);
	INSERT INTO total VALUES (1, 0);
};
my $keys =
  'ALTER TABLE part ADD FOREIGN KEY (item) REFERENCES item ON DELETE CASCADE ON UPDATE CASCADE';

sub star
{
	my ($name, $publication, @options) = @_;

	return [
		hub_and_sites(
			$servers[0], $name, "$schema $keys",
			$publication, map { [ $_, @options ] } @servers[ 1, 2 ])
	];
}

my %modes = (
	queued => star('queued', {}, updates => 'queued'),
	immediate => star('immediate', {}, updates => 'immediate'),
	merge => star(
		'merge',
		{ kind => 'merge', resolver => 'last', tracking => 'column' },
		schedule => '300 ms'),
	peer => [ mesh('peer', $schema, @servers) ]);
my @modes = sort keys %modes;
$modes{$_}[0]->sql("SELECT replicate.alter_article('p', 'total', resolver => 'additive')")
  for qw(queued merge);

sub statement
{
	my ($id, $other, $code) = map { int rand 12 } 1 .. 3;
	my @choices = (
		"INSERT INTO item VALUES ($id) ON CONFLICT DO NOTHING",
		"INSERT INTO item VALUES ($id, $code) ON CONFLICT DO NOTHING",
		"UPDATE item SET code = $code WHERE id = $id",
		"UPDATE item SET code = code WHERE id IN ($id, $other)",
		"UPDATE item SET id = $other WHERE id = $id",
		"DELETE FROM item WHERE id = $id",
		"INSERT INTO part SELECT $other, id FROM item WHERE id = $id ON CONFLICT (id) DO UPDATE SET item = $id",
		'WITH p AS (INSERT INTO payment DEFAULT VALUES) UPDATE total SET n = n + 1');

	return $choices[ rand @choices ];
}

# Many of its transactions fail, as they may.
sub start_writer
{
	my ($db) = @_;
	my $file = PostgreSQL::Test::Utils::tempdir() . '/writes.sql';

	append_to_file(
		$file,
		join '',
		map {
			join('\; ', map { statement } 0 .. rand 2) . ";\n"
		} 1 .. 60);
	return IPC::Run::start([ 'psql', '-Xq', '-f', $file, $db->dsn ], '<', '/dev/null', '>&',
		"$file.out");
}

my @paused;
for my $round (0 .. ($ENV{REPLICATE_ROUNDS} // 6) - 1)
{
	my $victim = $round / 2 % 3;
	my @writers = map { start_writer($_) } map { @{ $modes{$_} } } @modes;

	if ($round % 2)
	{
		crash($servers[$victim]);
	}
	else
	{
		$_->sql('SELECT replicate.resume_subscription(subscription) FROM replicate.subscriptions')
		  for splice @paused;
		@paused = map { $modes{$_}[ rand 3 ] } @modes;
		$_->sql(
			'SELECT replicate.pause_subscription(max(subscription)) FROM replicate.subscriptions')
		  for @paused;
	}
	$_->finish for @writers;
}
$_->sql('SELECT replicate.resume_subscription(subscription) FROM replicate.subscriptions')
  for @paused;

for my $mode (@modes)
{
	my $nodes = $modes{$mode};

	agree(
		$nodes, 'SELECT count(DISTINCT node) FROM writes',
		3, "$mode: all nodes are equal, and each has written");

	my $recorded = join ' ', map {
		$_->sql(
			"SELECT concat(local_row ->> 'token', ' ', remote_row ->> 'token') FROM replicate.conflicts"
		)
	} @$nodes;
	is( $nodes->[0]->sql(
			"SELECT token FROM writes EXCEPT SELECT token FROM item EXCEPT SELECT replaced FROM writes
			 EXCEPT SELECT m[1]::uuid FROM regexp_matches('$recorded', '\\S+', 'g') m EXCEPT SELECT NULL"),
		'',
		"$mode: each write is in the result, was replaced, or is among the conflicts");
	is( $recorded =~ /\S/ ? 'some' : 'none',
		$mode eq 'immediate' ? 'none' : 'some',
		"$mode: conflicts");
	is( $nodes->[0]->sql(
			'SELECT n - (SELECT count(*) FROM payment) FROM total; SELECT count(*) FROM part WHERE item NOT IN (SELECT id FROM item)'
		),
		"0\n0",
		"$mode: the sum is exact, and the foreign key holds") if $mode ne 'peer';
}
is($modes{immediate}[0]->sql('SELECT count(*) FROM pg_prepared_xacts'), 0,
	'nothing stays in doubt');

done_testing;
