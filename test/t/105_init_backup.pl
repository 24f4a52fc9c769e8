# init => 'backup' takes up a restored backup of the publisher or of a subscriber where it ends.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Backlog;
use Replicate::Disaster;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', archiving());
my $subscriber = start_subscriber();
my %command = runbook('A new subscriber from a backup', 'subscribe');
my ($pub, $sub) = bank_pair($publisher, $subscriber, 'bank');
my $dump = PostgreSQL::Test::Utils::tempdir . '/dump';
my $no_library = "shared_preload_libraries = ''";
my %copies;

sub start_database
{
	my (@arguments) = @_;
	return Replicate::Database->new(start_copy(@arguments), 'bank');
}

sub restore_dump
{
	my ($name) = @_;
	my $db = Replicate::Database->create($subscriber, $name);

	$db->start('pg_restore', '--exit-on-error', $dump, '--dbname')->finish
	  or die 'pg_restore failed';
	return $db;
}

# A comparison would put right the mark that this leaves in a table that nobody else writes.
sub subscribe_marked
{
	my ($name, $db, %options) = @_;
	my $dsn = $db->dsn;

	$db->sql(
		"SET session_replication_role = replica; UPDATE account SET balance = -1 WHERE id = 0");
	$copies{$name} = $db;
	return $pub->subscribe($db, name => $name, init => 'backup', %options) if %options;
	return $pub->sql($command{subscribe} =~ s/maine/$name/r =~ s/host=me1 dbname=bank/$dsn/r);
}

sub is_refused
{
	my ($db, $cause, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	return fails_with($pub, $pub->subscribe_call($db, name => 'refused', init => 'backup'),
		$cause, 'nosync', $test_name);
}

$pub->sql('INSERT INTO account VALUES (0)');
my $load = start_load($pub);
$publisher->backup('base');
my ($end) = slurp_file($publisher->backup_dir . '/base/backup_manifest') =~ /"End-LSN": "(.*?)"/;
$subscriber->backup('base');
$sub->start('pg_dump', '--format=custom', "--file=$dump")->finish or die 'pg_dump failed';
more_rows($pub);
$pub->sql("SELECT pg_create_restore_point('target')");
more_rows($pub);
archive_now($pub);

# The end of this one's recovery is in WAL of its own.
my $unsure = start_copy($publisher, 'base', 'unsure', settings => [$no_library]);
$unsure->safe_psql('postgres', 'SELECT txid_current(), pg_switch_wal();' x 3);
$unsure->append_conf('postgresql.conf', "shared_preload_libraries = 'replicate'");
crash($unsure);
subscribe_marked('unsure', Replicate::Database->new($unsure, 'bank'));
$pub->sync('unsure');
$pub->sql('ALTER TABLE branch ADD opened date; CREATE TABLE later AS SELECT 1 AS id');

subscribe_marked('plain', start_database($publisher, 'base', 'plain'));
subscribe_marked(
	'given',
	start_database($publisher, 'base', 'given', settings => [$no_library]),
	lsn => $end);
my $recovered = start_copy(
	$publisher, 'base', 'recovered',
	recovers => 1,
	settings => [ $no_library, "recovery_target_name = 'target'" ]);
$recovered->restart;
subscribe_marked('recovered', Replicate::Database->new($recovered, 'bank'));
subscribe_marked('physical', start_database($subscriber, 'base', 'physical'));
subscribe_marked('dumped', restore_dump('dumped'));
$pub->sync($_) for keys %copies;
more_rows($pub);
$pub->stop_pgbench($load);

for my $name (sort keys %copies)
{
	my $mark = $copies{$name}->sql(
		'SELECT balance FROM account WHERE id = 0; UPDATE account SET balance = 0 WHERE id = 0');

	is($mark, -1, "$name: no comparison") if $name ne 'unsure';
	catches_up($pub, $copies{$name}, "$name: no row is missed or doubled", $name);
}
catches_up($pub, $sub, 'the subscriber that was backed up is not disturbed');
$copies{plain}->wait_for_no_trace;
pass('a copy of the publisher stops capturing');
$pub->call('drop_subscription', $_) for keys %copies;
$_->{node}->stop for @copies{qw(unsure plain given recovered physical)};

# What the backup holds wrongly is mended: rows that a filter withholds, and what its source lacked.
$pub->sql(
	"SELECT replicate.create_publication('q', tables => '{}');
           SELECT replicate.add_article('q', 'branch', row_filter => 'id = 1')");
$pub->pause_subscription;
my ($skipped) = enqueue($pub, "UPDATE branch SET name = 'skipped'");
$pub->call('skip_transaction', 's', $skipped);
$pub->call('resume_subscription', 's');
$pub->sync;
$_->backup('later') for $publisher, $subscriber;

my $filtered = start_database($publisher, 'later', 'filtered');
$pub->subscribe($filtered, name => 'filtered', publication => 'q', init => 'backup');
$pub->sync('filtered');
is($filtered->sql('SELECT id FROM branch'), 1, 'a row filter is applied');
my $late = start_database($publisher, 'base', 'late', settings => [$no_library]);
my $incomplete = start_database($subscriber, 'later', 'incomplete');
$pub->subscribe($incomplete, name => 'incomplete', init => 'backup');
catches_up($pub, $incomplete, "another subscription's skip is not inherited", 'incomplete');
fails_with(
	$pub,
	$pub->subscribe_call(
		$late,
		name => 'refused',
		publication => 'q',
		init => 'backup'),
	'older than the publication',
	'nosync',
	'a backup from before the publication');

my $open = Replicate::Database->create($subscriber, 'open');
$open->sql(
	"CREATE ROLE guest; CREATE SCHEMA replicate AUTHORIZATION guest; SET ROLE guest;
            CREATE VIEW replicate.subscriber_positions AS SELECT 1 / 0 AS token");
fails_with(
	$pub,
	$pub->subscribe_call($open, name => 'refused', init => 'backup'),
	'controlled by role guest',
	'owner', "another role's objects are not read");

my ($stranger, $strangers_subscriber) = bank_pair($publisher, $subscriber, 'stranger');
is_refused($strangers_subscriber, 'another system', "another publisher's subscriber");
is_refused(Replicate::Database->create($subscriber, 'empty'), 'another system',
	'an empty database');
fails_with($pub, $pub->subscribe_call($sub, name => 'refused', lsn => $end),
	'only to init', 'Leave', 'lsn without a backup');

fails_with(
	$pub,
	$pub->subscribe_call($late, name => 'refused', init => 'backup', lsn => '0/1'),
	'cannot end at',
	'lsn', 'a wrong lsn');

{
	my ($source) = database_pair($publisher, $subscriber, 'joining');

	$source->sql('CREATE TABLE late (id int PRIMARY KEY)');
	$source->publish(tables => '{item}');
	$source->wait_for("SELECT state = 'capturing' FROM replicate.capture_status");
	my $writer = $source->session('BEGIN; INSERT INTO late VALUES (1)');
	$source->call('add_article', 'p', 'late');
	$publisher->backup('joining');
	$writer->query_safe('COMMIT');
	$writer->quit;

	my $copy = Replicate::Database->new(start_copy($publisher, 'joining', 'joining'), 'joining');
	$source->subscribe($copy, init => 'backup');
	$source->sync;
	is($copy->sql('TABLE late'),
		1, 'a row that was written before its table was published, and committed after the backup');
}

fill_queue($pub, 2);
$pub->sql('ALTER SYSTEM SET replicate.queue_history_size = 0; SELECT pg_reload_conf()');
$pub->wait_for("SELECT NOT replicate.queue_continues('$end')");
is_refused($late, 'too old', 'an old backup of the publisher');
is_refused(restore_dump('old'), 'too old', 'an old dump of a subscriber');

done_testing();
