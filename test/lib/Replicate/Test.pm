# Servers, databases and assertions for the TAP tests.
package Replicate::Test;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Database;
use Replicate::Template qw(init_from_template);
use Replicate::Wait qw(wait_until);
use Test::More;

our @EXPORT = qw(
  start_publisher start_subscriber database_pair replicated_pair
  converges stops_with fails_with crash restore seed_random wait_until
);

# The schema of the tests that need only something to replicate.
my $items = q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	INSERT INTO item VALUES (1, 'one'), (2, 'two'), (3, 'three');
};

# Left to PostgreSQL::Test::Cluster, a server that has crashed would end all the other tests too.
my @nodes;
END { local $? = 0; $_->stop('immediate', fail_ok => 1) for @nodes; }

# start_subscriber(NAME, SETTINGS...): a server that does not load the extension.
sub start_subscriber
{
	my ($name, @settings) = @_;
	my $node = PostgreSQL::Test::Cluster->new($name // 'subscriber');

	init_from_template($node);
	$node->append_conf(
		'postgresql.conf', join "\n",
		'log_statement = none',
		"log_line_prefix = '%m [%p] %b %d '",
		'wal_level = replica',
		'max_wal_senders = 4', @settings);
	$node->start;
	push @nodes, $node;
	return $node;
}

# start_publisher(NAME, SETTINGS...), with room for a database per scenario.
sub start_publisher
{
	my ($name, @settings) = @_;

	return start_subscriber(
		$name // 'publisher',
		slurp_file('test/publisher.conf'),
		'max_worker_processes = 80',
		'max_replication_slots = 20', @settings);
}

# Creates a database on each server. The publisher's gets the schema and the extension.
sub database_pair
{
	my ($publisher, $subscriber, $name, $schema) = @_;
	my ($pub, $sub) = map { Replicate::Database->create($_, $name) } $publisher, $subscriber;

	$pub->sql($schema // $items);
	$pub->sql('CREATE EXTENSION replicate');
	return ($pub, $sub);
}

# Like database_pair, and returns when subscription "s" to publication "p" has its first copy.
# The options are the subscription's, and replicate_ddl.
sub replicated_pair
{
	my ($publisher, $subscriber, $name, $schema, %options) = @_;
	my ($pub, $sub) = database_pair($publisher, $subscriber, $name, $schema);

	$pub->publish(replicate_ddl => delete $options{replicate_ddl} // 'true');
	$pub->subscribe($sub, %options);
	$pub->sync;
	return ($pub, $sub);
}

# Tests that the subscriber comes to hold the publisher's rows. A repair could hide a wrong
# delivery, so the conflicts recorded so far must be the expected ones: by default, none.
sub converges
{
	my ($pub, $sub, $test_name, %options) = @_;
	my $name = $options{subscription} // 's';
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	my $error = $pub->error($pub->sync_call($name));
	return fail($test_name) || diag($error) if $error;

	my $conflicts = $pub->sql(
		"SELECT string_agg(kind, ' ' ORDER BY id) FROM replicate.conflicts
		  WHERE subscription = '$name'");
	return is_deeply({ tables => $sub->contents, conflicts => $conflicts },
		{ tables => $pub->contents, conflicts => $options{conflicts} // '' }, $test_name);
}

# Tests that subscription "s" stops, names the cause and gives a hint.
sub stops_with
{
	my ($pub, $cause, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$pub->wait_for_state('stopped');
	like($pub->status('last_error'), $cause, "$test_name: stops with the cause");
	return like($pub->status('hint'), qr/\S/, "$test_name: has a hint");
}

# Tests that a call fails, names the cause and hints at the fix.
sub fails_with
{
	my ($db, $sql, $cause, $fix, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return like($db->error($sql), qr/ERROR: .*$cause.*\nHINT: [^\n]*$fix/s, $test_name);
}

# Crashes a server and waits until it is back: by kill -9 of one of its processes, which takes
# restart_after_crash, or else by an immediate stop.
sub crash
{
	my ($node, $pid) = @_;

	if (defined $pid)
	{
		my $offset = -s $node->logfile;
		kill 'KILL', $pid or die "could not kill $pid: $!";
		$node->wait_for_log(qr/ready to accept connections/, $offset);
	}
	else
	{
		$node->stop('immediate');
		$node->start;
	}
	return;
}

# Puts a backup of a server in the place of its data, so that only its history differs.
sub restore
{
	my ($node, $backup) = @_;

	$node->stop;
	system_or_bail('rm', '-r', $node->data_dir);
	$node->init_from_backup($node, $backup);
	$node->start;
	return;
}

# Seeds rand() and returns the seed, which is the same in every run unless REPLICATE_SEED is set.
sub seed_random
{
	my $seed = $ENV{REPLICATE_SEED} // 1;

	note "REPLICATE_SEED=$seed";
	srand $seed;
	return $seed;
}

1;
