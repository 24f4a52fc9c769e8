# The faults that begin with healthy subscriptions. Blows follow while they are being mended.
#
# Each takes the bank and the name of a subscription, and returns a list of these:
#	finish	a function with what a person does after the blows
#	excuse	a condition on replicate.conflicts for the rows that may be rewritten
#	mends	the subscriptions that may start over, and so may miss DDL
#	tears	the subscriptions whose books need not balance, so long as the status says so
package Soak::Incidents;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use File::Path qw(remove_tree);
use PostgreSQL::Test::Utils;
use Replicate::Pull qw(configure);
use Replicate::Test;
use Soak::Blows;
use Soak::FullDisk;
use Test::More;

our @EXPORT = qw(%INCIDENTS);

# Starts a call for blows to strike, and returns the function that sees it through.
sub _start_call
{
	my ($pub, $call) = @_;
	my $attempt = $pub->start_sql("SELECT FROM $call");

	return sub {
		$attempt->finish or wait_until($call, sub { _survives_link($pub, "SELECT FROM $call") });
	};
}

# A busy machine can make a link seem silent. Any other error is fatal.
sub _survives_link
{
	my ($pub, $sql) = @_;
	my $error = $pub->error("\\set VERBOSITY verbose\n$sql") or return 1;

	$error =~ /ERROR:  08/ or croak $error;
	return 0;
}

# A mend must not find a transaction that the publisher has not committed, or has committed once.
# It does replace the entries that lack the values of a column whose addition was missed.
sub _mended
{
	my (@names) = @_;
	return (
		mends => \@names,
		tears => \@names,
		excuse => "subscription = ANY (string_to_array('@names', ' ')) AND resolution = 'resynced'
		           AND ((table_name, kind) <> ('public.ledger', 'extra') OR local_row -> 'stamp' = 'null')"
	);
}

sub _resync
{
	my ($bank, $name) = @_;

	$bank->{subs}{$name}->sql(
		"DELETE FROM branch WHERE id % 7 = 0; UPDATE branch SET name = '' WHERE id % 9 = 0;
		 INSERT INTO branch VALUES (0, 'none')");
	return (
		finish => _start_call($bank->{pub}, "replicate.resync('$name', batch_size => 3)"),
		excuse => "(subscription, table_name, resolution) = ('$name', 'public.branch', 'resynced')"
	);
}

# Of the ledger, only the skipped entry may have to be made good.
sub _skip
{
	my ($bank, $name) = @_;
	my $pub = $bank->{pub};
	my $newest = "SELECT max(lsn) FROM replicate.pending_transactions('$name') HAVING count(*) > 5";
	my $lsn;

	$pub->call('pause_subscription', $name);
	wait_until(
		'a transaction to skip',
		sub {
			$lsn = $pub->sql($newest) or return;
			return !$pub->error("SELECT replicate.skip_transaction('$name', '$lsn')");
		});
	my $tick =
	  $pub->sql("SELECT new_row -> 'tick' FROM replicate.browse_commands('$lsn', '{ledger}')");
	$pub->call('resume_subscription', $name);
	return (
		finish => _start_call($pub, "replicate.apply_skipped('$name')"),
		tears => [$name],
		excuse => "subscription = '$name'
		           AND (table_name <> 'public.ledger' OR kind = 'missing' AND remote_row -> 'tick' = '$tick')"
	);
}

sub _reinitialize
{
	my ($bank, $name) = @_;

	$bank->{pub}->call('reinitialize', $name);
	return _mended($name);
}

sub _lose_slot
{
	my ($bank) = @_;

	$bank->{pub}->backlog($bank->{pub}->slot_query('pg_drop_replication_slot(slot_name)'));
	return _mended($bank->names);
}

# Restores a server to a backup that all subscribers are past. MEANWHILE runs while it is down.
sub _go_back
{
	my ($bank, $side, $meanwhile) = @_;
	my $node = $bank->{$side};

	$node->backup('last');
	my $tick = $bank->{pub}->sql('SELECT tick FROM clock');
	$_->wait_for("SELECT tick > $tick FROM clock") for values %{ $bank->{subs} };
	$node->stop('immediate');
	$meanwhile->() if $meanwhile;
	restore($node, 'last');
	remove_tree($node->backup_dir . '/last');
	return $bank->start_clients($side);
}

# The queue reaches back far enough, so nothing is excused.
sub _restore_subscriber
{
	my ($bank) = @_;

	_go_back($bank, 'subscriber');
	return;
}

sub _restore_publisher
{
	my ($bank) = @_;
	my @subs = @{ $bank->{subs} }{ $bank->names };
	my @held;

	_go_back(
		$bank,
		'publisher',
		sub {
			# A restart ends the sessions that may yet commit.
			$bank->{subscriber}->restart;
			$bank->start_clients('subscriber');
			@held = map { $_->contents } @subs;
		});
	$bank->wait_for_status("state = 'stopped' AND last_error LIKE '%restored or rewound%'");
	is_deeply([ map { $_->contents } @subs ], \@held, 'subscribers that are ahead are left alone');
	$bank->{pub}->call('reinitialize', $_) for $bank->names;
	return (_mended($bank->names), excuse => "resolution = 'resynced'");
}

# The transaction has its room on the publisher already, but needs more in the queue and beyond.
sub _fill_data_disk
{
	my ($bank, $side) = @_;
	my $node = $bank->{$side};
	my $offset = -s $bank->{publisher}->logfile;
	my $writer = $bank->{pub}->session('BEGIN; SELECT teller.file_away(300)');

	fill_disk($node, 'data');
	$writer->query_safe('COMMIT');
	$writer->quit;
	$bank->{publisher}->wait_for_log(qr/replicate [\w ]+ 53100 ERROR/, $offset);
	$bank->wait_for_status("state = 'retrying'");
	free_disk($node, 'data');
	$bank->start_clients('publisher');
	return;
}

# The server cannot go on without WAL, and may be unable to recover until there is room.
sub _fill_wal_disk
{
	my ($bank, $side) = @_;
	my $node = $bank->{$side};
	my $offset = -s $node->logfile;

	fill_disk($node, 'wal');
	wait_until(
		'WAL to run out',
		sub {
			try_statement($node, 'SELECT pg_switch_wal()');
			return slurp_file($node->logfile, $offset) =~ /53100 PANIC/;
		});
	$node->stop('immediate', fail_ok => 1);
	free_disk($node, 'wal');
	$node->start;
	$bank->start_clients($side);
	return;
}

# A transaction that has written the table keeps the loader waiting.
sub _kill_loader
{
	my ($bank) = @_;
	my $pub = $bank->{pub};

	$pub->sql(
		'CREATE TABLE annex.loan AS TABLE branch; ALTER TABLE annex.loan ADD PRIMARY KEY (id)');
	my $writer = $pub->session("BEGIN; UPDATE annex.loan SET name = 'lost'");
	$pub->call('add_article', 'p', 'annex.loan');
	kill_process($bank, 'publisher', worker('loader'));
	$writer->quit;
	return;
}

# One that a blow has made fail would be tried again only after a minute.
sub _end_validations
{
	my ($pub, $name) = @_;
	my $hasten = "SELECT replicate.resume_subscription('$name')
	                FROM replicate.requested_checks HAVING count(problem) > 0";

	$pub->sql("SELECT replicate.alter_subscription('$name', validate_every => '0')");
	return $pub->wait_for("$hasten; SELECT count(*) = 0 FROM replicate.requested_checks");
}

sub _kill_validator
{
	my ($bank, $name) = @_;
	my $pub = $bank->{pub};
	my $lock = $pub->session('BEGIN; LOCK branch');

	$pub->sql("SELECT replicate.alter_subscription('$name', validate_every => '1 s')");
	kill_process($bank, 'publisher', worker('validator'));
	$lock->quit;
	return (finish => sub { _end_validations($pub, $name) });
}

# A silent link keeps the farewell waiting.
sub _kill_farewell
{
	my ($bank) = @_;
	my $pub = $bank->{pub};
	my $dsn = $bank->dsn(Replicate::Database->new($bank->{subscriber}, 'postgres'));

	configure($bank->{publisher}, 'replicate.link_timeout', '1h');
	$pub->sql("SELECT replicate.create_publication('nothing', tables => '{}')");
	$pub->subscribe($dsn, name => 'brief', publication => 'nothing');
	$bank->{link_to}{subscriber}->silence;
	$pub->sql(
		"SELECT replicate.drop_subscription('brief'); SELECT replicate.drop_publication('nothing')"
	);
	kill_process($bank, 'publisher', worker('farewell'));
	configure($bank->{publisher}, 'replicate.link_timeout');
	$bank->{link_to}{subscriber}->restore;
	return;
}

# Only after the first kill are the agents sure to be in a pool. They go on sharing a process during the blows.
sub _kill_pool
{
	my ($bank) = @_;

	configure($bank->{publisher}, 'replicate.dedicated_agents', 0);
	kill_process($bank, 'publisher', worker('agent'));
	kill_process($bank, 'publisher', worker('agent'));
	return (finish => sub { configure($bank->{publisher}, 'replicate.dedicated_agents') });
}

our %INCIDENTS = (
	'resync' => \&_resync,
	'skip' => \&_skip,
	'reinitialize' => \&_reinitialize,
	'lose the slot' => \&_lose_slot,
	'restore the subscriber' => \&_restore_subscriber,
	'restore the publisher' => \&_restore_publisher,
	'kill the loader' => \&_kill_loader,
	'kill the validator' => \&_kill_validator,
	'kill the farewell' => \&_kill_farewell,
	'kill the pool' => \&_kill_pool);

for my $side (qw(publisher subscriber))
{
	$INCIDENTS{"fill the ${side}'s data disk"} = sub { _fill_data_disk(shift, $side) };
	$INCIDENTS{"fill the ${side}'s WAL disk"} = sub { _fill_wal_disk(shift, $side) };
}

1;
