# Random transactions on few rows, so that folding meets every sequence of changes to a key.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

seed_random();

my ($pub, $sub) = replicated_pair(
	start_publisher(), start_subscriber(), 'random', q{
	CREATE TABLE plain (k int PRIMARY KEY, u int, big text);
	CREATE TABLE two_keys (k int PRIMARY KEY, u int UNIQUE, big text);
	CREATE TABLE composite (k int, u int, big text, PRIMARY KEY (u, k));
	CREATE TABLE full_identity (k int PRIMARY KEY, u int, big text);
	ALTER TABLE full_identity REPLICA IDENTITY FULL;
	CREATE TABLE by_index (k int NOT NULL UNIQUE, u int, big text);
	ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_k_key;
	CREATE TABLE keyless (k int, u int, big text);
	CREATE TABLE parted (k int PRIMARY KEY, u int, big text) PARTITION BY HASH (k);
	CREATE TABLE parted_0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
	CREATE TABLE parted_1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
	SELECT format('ALTER TABLE %I ALTER big SET STORAGE EXTERNAL', tablename)
	  FROM pg_tables WHERE schemaname = 'public' \gexec
});
my @tables = qw(plain two_keys composite full_identity by_index keyless parted);

sub pick
{
	my @choices = @_;
	return $choices[ rand @choices ];
}

sub statement
{
	my $table = pick(@tables);
	my ($k, $other, $u) = map { int rand 12 } 1 .. 3;
	my $big = pick('NULL', "'small'", map { "repeat('$_', 3000)" } int rand 100);
	my $one_row = "k = $k AND ctid = (SELECT min(ctid) FROM $table WHERE k = $k)";
	my $insert = "INSERT INTO $table VALUES ($k, $u, $big) ON CONFLICT DO NOTHING";

	return "TRUNCATE $table;" if rand() < 0.004;
	return pick(
		($insert) x 4,
		"UPDATE $table SET big = $big WHERE k = $k",
		"UPDATE $table SET u = u WHERE k < $k",
		"UPDATE $table SET u = $u WHERE $one_row AND $u NOT IN (SELECT u FROM $table)",
		"UPDATE $table SET k = $other WHERE $one_row AND $other NOT IN (SELECT k FROM $table)",
		"DELETE FROM $table WHERE $one_row",
		"DELETE FROM $table WHERE u = $u") . ';';
}

sub statements
{
	my ($depth) = @_;

	return join "\n", map {
		$depth < 2 && rand() < 0.1
		  ? "SAVEPOINT s;\n"
		  . statements($depth + 1)
		  . pick('', "\nROLLBACK TO s;")
		  . "\nRELEASE s;"
		  : statement()
	} 0 .. rand 10;
}

for my $round (1 .. 12)
{
	my $script = join "\n",
	  map { ('BEGIN;', statements(0), rand() < 0.1 ? 'ROLLBACK;' : 'COMMIT;') } 1 .. 150;

	$round % 3 ? $pub->backlog($script) : $pub->sql($script);
	converges($pub, $sub, "round $round") or last;
}

done_testing();
