# Agents of several publishers in one process.
use strict;
use warnings FATAL => 'all';

use Replicate::Sites;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $middle = start_publisher('distributor', 'max_worker_processes = 7');
my $subscriber = start_subscriber();
my $distributor = Replicate::Database->create($middle, 'distributor');
my (%sources, %sites);

$distributor->sql('CREATE EXTENSION replicate');
for my $name (qw(east west))
{
	my ($pub, $sub) = database_pair($publisher, $subscriber, $name);

	$pub->publish;
	$distributor->call('add_publisher', $name, $pub->dsn);
	$sites{$name} = [ $sub, Replicate::Database->create($subscriber, "${name}2") ];
	$distributor->subscribe($_, name => $_->{name}, publisher => $name) for @{ $sites{$name} };
	$sources{$name} = $pub;
}
ok(wait_until_shared($distributor, 4), 'the agents of two publishers share a process');

$sources{$_}
  ->sql("INSERT INTO item VALUES (4, '$_'); ALTER TABLE item ADD $_ int; UPDATE item SET $_ = id")
  for keys %sources;
sync_all($distributor);
for my $name (sort keys %sources)
{
	is_deeply(
		[ map { $_->contents } @{ $sites{$name} } ],
		[ ($sources{$name}->contents) x 2 ],
		"each takes the queue of its own: $name");
}

my ($third) = database_pair($publisher, $subscriber, 'third');
fails_with(
	$distributor,
	"SELECT replicate.add_publisher('third', '" . $third->dsn . "')",
	qr/8 workers are needed/,
	qr/max_worker_processes/, 'each publisher needs a slot');

done_testing();
