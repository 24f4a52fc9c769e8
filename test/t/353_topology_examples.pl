# The examples of the pages on topologies and on several writers, taken from those pages.
use strict;
use warnings FATAL => 'all';

use Replicate::Page;
use Replicate::Test;
use Test::More;

my ($near, $far) = map { start_publisher($_) } qw(near far);
my $visits = q{
	CREATE TABLE visit (id int PRIMARY KEY, region text);
	CREATE TABLE stock (id int PRIMARY KEY, quantity int);
	INSERT INTO visit VALUES (1, 'north'), (2, 'kent');};

sub node
{
	my ($server, $name, $schema) = @_;
	my $db = Replicate::Database->create($server, $name);

	$db->sql('CREATE EXTENSION replicate;' . ($schema // ''));
	return $db;
}

my %host = (
	oltp1 => node($near, 'oltp1', $visits),
	de1 => Replicate::Database->create($near, 'de1'),
	map { $_ => node($far, $_) } qw(br1 n1 w1 s1));
my ($topologies, $writers) =
  map { Replicate::Page->new($_, %host) } 'docs/topologies.md', 'docs/writers.md';

my $distributor = node($far, 'distributor');
$near->safe_psql('postgres', 'CREATE ROLE repl LOGIN SUPERUSER');
$topologies->run($host{oltp1}, qr/create_publication/);
$topologies->run($distributor, qr/add_publisher/);
$distributor->sync('delaware');
is($host{de1}->sql('SELECT count(*) FROM visit'), 2, 'a remote distributor delivers');
$topologies->run($distributor, qr/alter_publisher/);
is($distributor->sql('SELECT sync_with_backup FROM replicate.publishers'),
	't', 'and holds WAL for its backups');
$_->sql('DROP EXTENSION replicate') for $distributor, $host{oltp1};

my $hub = node($near, 'hub', $visits);
my $kent = Replicate::Database->create($far, 'kent');
$topologies->{hosts}{oltp1} = $hub;
$topologies->run($hub, $_) for qr/create_publication/, qr/grant_publication/;
$topologies->run($kent, qr/create_pull_subscription/);
is($kent->sql('SELECT count(*) FROM visit'), 2, 'a subscriber pulls');
$kent->sql('DROP EXTENSION replicate');

$hub->call('drop_subscription', 'kent');
$writers->run($hub, qr/'queued'/);
$hub->sync('branch');
$host{br1}->sql("INSERT INTO visit VALUES (3, 'branch')");
$hub->sync('branch');
is($hub->sql('SELECT region FROM visit WHERE id = 3'), 'branch', 'a queued change comes back');
$_->sql('DROP EXTENSION replicate CASCADE') for $host{br1}, $hub;

my $office = node($near, 'office', $visits);
$writers->run($office, qr/'merge'/);
is($host{n1}->sql('SELECT region FROM visit'), 'north', 'a merge site has its rows');
$_->sql('DROP EXTENSION replicate CASCADE') for $host{n1}, $office;

$writers->run(node($near, 'east', $visits), qr/add_peer/);
is($host{s1}->sql('SELECT count(*) FROM visit'), 2, 'peers join');

$_->is_covered for $topologies, $writers;

done_testing();
