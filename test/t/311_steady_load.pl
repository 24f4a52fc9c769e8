# Under a steady load with DDL, validations and conflicts, nothing grows. It runs by "make soak".

use strict;
use warnings FATAL => 'all';

use lib 'test/soak';

use List::Util qw(min);
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Soak::Bank;
use Soak::Chores;
use Test::More;

my $minutes = $ENV{REPLICATE_SOAK_MINUTES} or plan skip_all => 'run by: make soak MODE=steady';
my $bank = Soak::Bank->new(
	rate => $ENV{REPLICATE_SOAK_RATE},
	settings => [ 'replicate.queue_history_size = 4MB', 'replicate.conflict_retention = 1min' ]);
my $pub = $bank->{pub};

# New tables make agents start afresh, which would hide a leak. So they have a subscription of their own.
my $annex = Replicate::Database->create($bank->{subscriber}, 'annex');
$pub->sql("SELECT replicate.create_publication('annex', schemas => '{annex}')");
$pub->subscribe($annex, name => 'annex', publication => 'annex');
$pub->sync('annex');
$pub->sql("SELECT replicate.alter_subscription('double', validate_every => '20 s')");

my $administrator =
  $pub->session("SET client_min_messages = warning; SET application_name = administrator");
$administrator->set_query_timer_restart;

my (%samples, %processes, @problems);

sub work
{
	my @chores = (@ADDITIONS, @ALTERATIONS);
	my $since = $pub->sql('SELECT now()');

	$bank->{subs}{$_}->sql('DELETE FROM branch WHERE id <= 5') for $bank->names;
	$bank->sync(
		"$chores[rand @chores];
		 UPDATE branch SET name = reverse(name) WHERE id <= 5;
		 CREATE TABLE annex.loan AS TABLE branch");
	$administrator->query_safe(
		"SELECT * FROM replicate.validate('single'); TABLE replicate.status");
	push @problems, $bank->check_logs, $bank->check_repairs($since, "table_name = 'public.branch'");
	$bank->sync(tidy_up());
	return;
}

# Shared memory is left out: a process is charged with more of it as it touches more buffers.
sub private_kilobytes
{
	my ($pid) = @_;
	return (eval { slurp_file("/proc/$pid/status") } // '') =~ /^RssAnon:\s*(\d+)/m;
}

# Those that last: the workers but for validators, their sessions, and the administrator's.
sub measure_memory
{
	my ($node) = @_;
	my %pids = split /[|\n]/, $node->safe_psql(
		'postgres', q{
		SELECT name || ' #' || row_number() OVER (PARTITION BY name ORDER BY backend_start), pid
		  FROM pg_stat_activity,
		       concat_ws(' ', current_setting('cluster_name') || ':',
		                 coalesce(nullif(application_name, ''), backend_type), 'in ' || datname,
		                 'of ' || substring(query FROM '^subscription (.*)')) name
		 WHERE name ~ ': (replicate|administrator)' AND name !~ 'validator|annex'
		   AND backend_start < now() - interval '5 s'});

	for my $name (keys %pids)
	{
		push @{ $samples{"memory on $name"} }, private_kilobytes($pids{$name});
		$processes{$name}{ $pids{$name} } = 1;
	}
	return;
}

sub measure_tables_and_connections
{
	my ($db) = @_;
	my %values = split /[|\n]/, $db->sql(
		q{
		SELECT format('size of %s in %s', regexp_replace(relname, '_\d+$', ''), current_database()),
		       sum(pg_total_relation_size(oid)) / 1024
		  FROM pg_class WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'r' GROUP BY 1;
		SELECT 'connections to ' || current_database(), count(*)
		  FROM pg_stat_activity WHERE datname = current_database()});

	push @{ $samples{$_} }, $values{$_} for keys %values;
	return;
}

# third(N, SAMPLES...): the least of the first, second or last third. A leak raises that, whereas
# malloc keeps what a large batch has needed for minutes at a time.
sub third
{
	my ($number, @all) = @_;
	return min(@all[ @all * $number / 3 .. @all * ($number + 1) / 3 - 1 ]);
}

# By how much a figure may rise once the first third has warmed things up.
sub allowance
{
	my ($name) = @_;

	return 1 if $name =~ /^connections/;
	return 256 if $name =~ /^memory/;

	# The queue goes by segments, and the position's old versions come and go with vacuum.
	return 1024 if $name =~ /^size of queue in/;
	return $name =~ /^size of subscriber_positions/ ? 256 : 32;
}

seed_random();
$bank->start_clients($_) for qw(publisher subscriber);
my $end = time + 60 * $minutes;
while ((my $start = time) < $end)
{
	work();
	measure_memory($bank->{$_}) for qw(publisher subscriber);
	measure_tables_and_connections($_) for $pub, $annex, values %{ $bank->{subs} };
	note join ', ', map { "$_: $samples{$_}[-1]" } grep { !/^size/ } sort keys %samples;
	wait_until('the next turn', sub { time >= $start + 10 });
}
$administrator->quit;
is(join("\n", @problems, $bank->check_contents), '', 'the subscribers are right');

diag sprintf '%d transactions in %s minutes; the least of each third, in kB or connections:',
  $pub->sql('SELECT tick FROM clock'), $minutes;

# A session that came and went has too few samples.
for my $name (grep { @{ $samples{$_} } >= 3 * $minutes } sort keys %samples)
{
	my @thirds = map { third($_, @{ $samples{$name} }) } 0 .. 2;

	diag sprintf '%-64s %7d %7d %7d', $name, @thirds if $name !~ /^size/ || $thirds[2] > 64;
	cmp_ok($thirds[2], '<=', $thirds[1] + allowance($name), "$name stays flat");
}
is(join(', ', grep { /#1$/ && keys %{ $processes{$_} } > 1 } sort keys %processes),
	'', 'no process was replaced, which would hide a leak');

done_testing();
