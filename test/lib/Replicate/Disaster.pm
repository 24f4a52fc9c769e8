# A write load, backups and the runbook's commands, for the tests of restores and failover.
package Replicate::Disaster;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

our @EXPORT = qw(
  $BANK bank_pair start_load more_rows ledger_rows fill_queue wait_for_small_queue events
  catches_up is_mended_by_itself runbook retire archiving archive_now recover start_copy
);

# A doubled or missed transaction shows in the ledger, and in the journal, which has no key.
our $BANK = q{
	CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL DEFAULT 0);
	CREATE TABLE ledger (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), account int REFERENCES account);
	CREATE TABLE journal (account int);
	CREATE TABLE branch (id int PRIMARY KEY, name text);
	CREATE TABLE filler (id int PRIMARY KEY, note text);
	INSERT INTO account SELECT generate_series(1, 100);
	INSERT INTO branch VALUES (1, 'Dover'), (2, 'Lewes');
};

my $transaction = q{\set id random(1, 100)
	BEGIN;
	UPDATE account SET balance = balance + 1 WHERE id = :id;
	INSERT INTO ledger (account) VALUES (:id);
	INSERT INTO journal VALUES (:id);
	COMMIT;
};

# Holds the load's script and the WAL archive.
my $scratch;

INIT
{
	$scratch = PostgreSQL::Test::Utils::tempdir;
	append_to_file("$scratch/load.sql", $transaction);
}

my @copies;
END { local $? = 0; $_->stop('immediate', fail_ok => 1) for @copies; }

sub bank_pair
{
	my ($publisher, $subscriber, $name) = @_;
	return replicated_pair($publisher, $subscriber, $name, $BANK);
}

sub ledger_rows
{
	my ($db) = @_;
	return $db->sql('SELECT count(*) FROM ledger');
}

# Waits until the ledger has grown.
sub more_rows
{
	my ($db) = @_;
	return $db->wait_for('SELECT count(*) >= 10 + ' . ledger_rows($db) . ' FROM ledger');
}

# Returns when it is writing; stop_pgbench ends it.
sub start_load
{
	my ($pub) = @_;
	my $load = $pub->start_pgbench('--rate=200', '--random-seed=1', "--file=$scratch/load.sql");

	more_rows($pub);
	return $load;
}

# Writes about so many megabytes that do not compress.
sub fill_queue
{
	my ($pub, $megabytes) = @_;
	return $pub->sql(
		"INSERT INTO filler
		 SELECT g, (SELECT string_agg(md5(random() || '/' || g + n), '') FROM generate_series(1, 50) n)
		   FROM generate_series(1, 700 * $megabytes) g ON CONFLICT (id) DO UPDATE SET note = excluded.note"
	);
}

sub wait_for_small_queue
{
	my ($pub) = @_;
	return $pub->wait_for('SELECT queue_size < 1.5e6 FROM replicate.capture_status');
}

# The events of these kinds so far, in order.
sub events
{
	my ($pub, @kinds) = @_;
	return $pub->sql(
		"SELECT string_agg(event, ' ' ORDER BY id) FROM replicate.history
	                   WHERE event = ANY (string_to_array('@kinds', ' '))");
}

sub _ends_equal
{
	my ($pub, $sub, $name) = @_;

	$pub->sync($name);
	return {
		tables => $sub->contents,
		state => $pub->sql("SELECT state FROM replicate.status WHERE subscription = '$name'"),
		repairs => $pub->sql("SELECT * FROM replicate.conflicts WHERE resolution = 'repaired'")
	};
}

# Tests that a subscriber becomes equal through the stream alone.
sub catches_up
{
	my ($pub, $sub, $test_name, $name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	$name //= 's';
	my $seen = _ends_equal($pub, $sub, $name);
	$seen->{mending} = $pub->sql(
		"SELECT detail FROM replicate.history WHERE subscription = '$name' AND event = 'mending'");
	return is_deeply($seen,
		{ tables => $pub->contents, state => 'replicating', repairs => '', mending => '' },
		$test_name);
}

# Tests that subscription "s" becomes equal, and why it was last mended.
sub is_mended_by_itself
{
	my ($pub, $sub, $cause, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	is_deeply(_ends_equal($pub, $sub, 's'),
		{ tables => $pub->contents, state => 'replicating', repairs => '' }, $test_name);
	return like(
		$pub->sql(
			"SELECT detail FROM replicate.history WHERE event = 'mending' ORDER BY id DESC LIMIT 1"
		),
		$cause,
		"$test_name: the history has the cause");
}

# The commands under a heading of the runbook, by the given names, which must cover them all.
sub runbook
{
	my ($heading, @names) = @_;
	my ($section) =
	  slurp_file('docs/runbook-disasters.md') =~ /^#+ \Q$heading\E.*?\n(.*?)(?=^## |\z)/ms;
	my @commands =
	  map { s/'delaware'/'s'/gr =~ s/'sales'/'p'/gr } $section =~ /^```sql\n(.*?)^```/msg;

	croak "\"$heading\" has " . @commands . ' commands' if @commands != @names;
	return map { $names[$_] => $commands[$_] } 0 .. $#names;
}

# Frees a scenario's workers and slot.
sub retire
{
	my ($pub) = @_;

	$pub->sql('DROP EXTENSION replicate');
	return $pub->wait_for_no_trace;
}

# The settings of the one server that archives.
sub archiving
{
	return ('archive_mode = on',
		"archive_command = 'cp %p $scratch/%f.part && mv $scratch/%f.part $scratch/%f'");
}

sub archive_now
{
	my ($db) = @_;
	my $segment = $db->sql('SELECT pg_walfile_name(pg_switch_wal() - 1)');

	return wait_until("segment $segment", sub { -f "$scratch/$segment" });
}

sub _start_recovered
{
	my ($node, @settings) = @_;

	$node->append_conf(
		'postgresql.conf', join "\n",
		"restore_command = 'cp $scratch/%f %p'",
		'recovery_target_action = promote', @settings);
	$node->set_recovery_mode;
	$node->start;
	return $node->poll_query_until('postgres', 'SELECT NOT pg_is_in_recovery()')
	  || croak 'recovery does not end';
}

# Replaces a server's data by a backup, and replays the archive over it.
sub recover
{
	my ($node, $backup, @settings) = @_;

	$node->stop('immediate');
	system_or_bail('rm', '-r', $node->data_dir);
	$node->init_from_backup($node, $backup);
	return _start_recovered($node, @settings);
}

# start_copy(NODE, BACKUP, NAME, OPTIONS): starts another server from a backup. The options are
# settings, recovers, and those of init_from_backup.
sub start_copy
{
	my ($node, $backup, $name, %options) = @_;
	my $copy = PostgreSQL::Test::Cluster->new($name);
	my @settings = ('archive_mode = off', @{ $options{settings} // [] });

	push @copies, $copy;
	$copy->init_from_backup($node, $backup, %options);
	$copy->append_conf('postgresql.conf', join "\n", @settings);
	$options{recovers} ? _start_recovered($copy) : $copy->start;
	return $copy;
}

1;
