# Random transactions on filtered tables: first copy, stream, validation and resync agree.
use strict;
use warnings FATAL => 'all';

use File::Temp qw(tempfile);
use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

seed_random();

my @tables = qw(plain keyless merged parent child grandchild);
my $schema = q{
	CREATE TABLE plain (k int PRIMARY KEY, u int, big text, hidden int);
	CREATE TABLE keyless (LIKE plain);
	CREATE TABLE merged (LIKE plain INCLUDING ALL) PARTITION BY HASH (k);
	CREATE TABLE merged_0 PARTITION OF merged FOR VALUES WITH (MODULUS 2, REMAINDER 0);
	CREATE TABLE merged_1 PARTITION OF merged FOR VALUES WITH (MODULUS 2, REMAINDER 1);
	CREATE TABLE parent (LIKE plain INCLUDING ALL);
	CREATE TABLE child (LIKE plain INCLUDING ALL, UNIQUE (hidden));
	CREATE TABLE grandchild (LIKE plain);
	SELECT format('ALTER TABLE %I ALTER big SET STORAGE EXTERNAL', tablename)
	  FROM pg_tables WHERE schemaname = 'public' \gexec
};

sub pick
{
	my @choices = @_;
	return $choices[ rand @choices ];
}

# Waiting for its lock, TRUNCATE would have a comparison of joined tables give way.
my $truncates = 1;

sub statement
{
	my $table = pick(@tables);
	my ($k, $other, $u) = map { int rand 12 } 1 .. 3;
	my $big = pick('NULL', "'small'", map { "repeat('$_', 3000)" } int rand 100);
	my $one_row = "k = $k AND ctid = (SELECT min(ctid) FROM $table WHERE k = $k)";
	my $insert = "INSERT INTO $table VALUES ($k, $u, $big) ON CONFLICT DO NOTHING";

	return "TRUNCATE $table;" if $truncates && rand() < 0.003;
	return pick(
		($insert) x 4,
		("UPDATE $table SET u = $u WHERE k = $k") x 2,
		"UPDATE $table SET big = $big WHERE k = $k",
		"UPDATE $table SET hidden = $u WHERE $one_row AND NOT EXISTS (SELECT FROM $table WHERE hidden = $u)",
		"UPDATE $table SET k = $other WHERE $one_row AND $other NOT IN (SELECT k FROM $table)",
		"DELETE FROM $table WHERE $one_row") . ';';
}

sub transactions
{
	my ($count) = @_;
	return join "\n", map {
		('BEGIN;', (map { statement() } 0 .. rand 6), 'COMMIT;')
	} 1 .. $count;
}

# Runs CODE while transactions commit, and returns when both are done.
sub under_load
{
	my ($pub, $code) = @_;
	my ($file, $path) = tempfile(UNLINK => 1);

	print {$file} transactions(500);
	close $file or die "could not write $path: $!";
	my $load = $pub->start(qw(psql -Xq -v ON_ERROR_STOP=1 -f), $path);
	$code->();
	return $load->finish || die 'the load has failed';
}

sub expected
{
	my ($limit, $joins) = @_;
	my $parents = "parent WHERE u < $limit";
	my $children = "child WHERE u IN (SELECT k FROM $parents)";

	return (
		plain => "SELECT k, big FROM plain WHERE u < $limit",
		keyless => "SELECT k, u, big FROM keyless WHERE u < $limit",
		flat => "merged WHERE u < $limit",
		parent => $parents,
		$joins
		? (child => $children, grandchild => "grandchild WHERE u IN (SELECT k FROM $children)")
		: ());
}

my $servers = [ start_publisher(), start_subscriber() ];
for my $joins (0, 1)
{
	scenario $servers, $joins ? 'joined' : 'filtered', $schema, sub {
		my ($pub, $sub) = @_;
		my @filter = (row_filter => "u < replicate.parameter('limit')::int");
		my $set_limit = q{SELECT replicate.alter_subscription('s', parameters => '{"limit": 8}')};

		add_article($pub, 'plain', @filter, columns => '{k,big}');
		add_article($pub, 'keyless', @filter, columns => '{k,u,big}');
		add_article($pub, 'merged', @filter, target => 'flat');
		add_article($pub, 'parent', @filter);
		add_article($pub, 'child', join_filter => 'child.u = parent.k') if $joins;
		add_article($pub, 'grandchild', join_filter => 'grandchild.u = child.k') if $joins;
		$pub->sql(transactions(100));

		under_load($pub, sub { $pub->subscribe($sub, parameters => '{"limit": 6}') });
		delivers($pub, $sub, 'a first copy under load', expected(6, $joins));
		for my $round (1 .. 4)
		{
			$pub->backlog(transactions(10 * $round));
			delivers($pub, $sub, "backlog $round", expected(6, $joins));
		}
		$truncates = !$joins;
		under_load($pub, sub { is(drift($pub), '', 'validation under load finds nothing') });
		under_load($pub, sub { is(resync($pub), '', 'nor does a resync') });
		delivers($pub, $sub, 'the stream', expected(6, $joins));
		under_load($pub, sub { $pub->sql($set_limit) });
		delivers($pub, $sub, 'other parameters under load', expected(8, $joins));
	};
}

done_testing();
