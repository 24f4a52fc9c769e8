# The subscriber's plans do not depend on its statistics, and never read a table for each row.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $subscriber = start_subscriber(
	'subscriber',
	'session_preload_libraries = auto_explain',
	'auto_explain.log_min_duration = 0',
	'autovacuum = off');
my ($pub, $sub) = replicated_pair(
	start_publisher(), $subscriber, 'plans', q{
	CREATE TABLE hook (id bigint PRIMARY KEY, n int);
	CREATE TABLE job (id int PRIMARY KEY, tenant int); CREATE INDEX rival ON job (tenant, id);
	CREATE TABLE keyless (id int NOT NULL, n int); CREATE INDEX ON keyless (id);
	CREATE TABLE coded (id int PRIMARY KEY, code numeric UNIQUE DEFERRABLE, tags int[] UNIQUE DEFERRABLE);
	CREATE TABLE watched (id int PRIMARY KEY, n int);
	INSERT INTO job SELECT generate_series(1, 300), 0;
	INSERT INTO keyless SELECT generate_series(1, 20000), 0});

# Returns the plans by which the subscriber applies a backlog.
sub plans_for
{
	my ($sql) = @_;
	my $offset = -s $subscriber->logfile;

	$pub->backlog($sql);
	$pub->sync;
	return slurp_file($subscriber->logfile, $offset);
}

sub count { my @matches = @_; return scalar @matches; }

# The statistics say that these are empty.
plans_for('DELETE FROM job');
$sub->sql('ANALYZE hook, job, keyless');
plans_for(
	'INSERT INTO hook SELECT generate_series(-500, 500), 0; INSERT INTO job SELECT i, i % 9 FROM generate_series(1, 3000) i'
);

my $plans = plans_for(
	'BEGIN; UPDATE hook SET n = id WHERE id % 2 = 0; UPDATE hook SET id = id * 1001 WHERE id % 2 <> 0; COMMIT'
);
is(count($plans =~ /Update on hook t .*\n.*Merge Join(?:.*\n){2,7}.*Index Cond: \(id = ANY/g),
	2, 'updates of many rows take one index scan, with and without their keys');

$plans = join '', map { plans_for($_) } 'UPDATE job SET tenant = 0 WHERE id = 1',
  'UPDATE job SET tenant = 0 WHERE id <= 50', 'DELETE FROM job WHERE id <= 50';
is(count($plans =~ /on job t .*\n.*Merge Join/g),
	3, 'an index that has the key behind another column is not read for each row');
SKIP:
{
	skip 'a skip scan may take that index', 1 if $sub->sql('SHOW server_version_num') >= 180000;
	is(join(' ', $plans =~ /Scan using (\w+) on job/g), 'job_pkey job_pkey job_pkey', 'or at all');
}

unlike(
	plans_for('UPDATE keyless SET n = 1 WHERE id <= 100'),
	qr/Seq Scan on keyless/,
	'a table without a key is searched by its index');

$sub->sql(
	q{DROP TABLE watched; CREATE TABLE watched (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
	  CREATE TABLE leaf PARTITION OF watched DEFAULT;
	  CREATE TABLE seen (id serial, operation text, has_loops boolean);
	  CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
	      INSERT INTO public.seen VALUES (DEFAULT, TG_OP, current_setting('enable_nestloop')::boolean);
	      RETURN NULL; END $$;
	  CREATE TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON leaf FOR EACH ROW EXECUTE FUNCTION see();
	  ALTER TABLE leaf ENABLE ALWAYS TRIGGER see});
plans_for(
	'UPDATE hook SET n = 1; INSERT INTO watched VALUES (1, 0); UPDATE watched SET n = 1; DELETE FROM watched'
);
is( $sub->sql("SELECT string_agg(operation, ' ' ORDER BY id) FROM seen"),
	'INSERT UPDATE DELETE',
	"a trigger on the subscriber's own partition sees every change");
is($sub->sql('SELECT bool_and(has_loops) FROM seen'), 't', 'and is not planned as for a merge');

$plans = plans_for(
	'BEGIN; INSERT INTO coded VALUES (0, 0); COMMIT; BEGIN;'
	  . join('',
		map { "INSERT INTO coded VALUES ($_, $_); INSERT INTO watched VALUES ($_);" } 1 .. 20)
	  . 'COMMIT');
is(count($plans =~ /Query Text: .*num_nulls\(code\).*boolean/g),
	0, 'a deferrable key of a built-in type is checked for the new rows');
cmp_ok(count($plans =~ /Query Text: .*num_nulls\(tags\).*boolean/g),
	'<=', 2, 'and any other once a batch');

$sub->sql('DROP TABLE seen');
is(drift($pub), '', 'the rows are right');

done_testing();
