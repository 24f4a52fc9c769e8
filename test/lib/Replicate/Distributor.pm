# A publisher, its remote distributor and a subscriber.
package Replicate::Distributor;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Replicate::Test;

our @EXPORT = qw(start_distributor distribute distributed_trio disband);

sub start_distributor
{
	my ($name, @settings) = @_;
	return start_publisher($name // 'distributor', 'wal_level = replica', @settings);
}

# Creates a database that distributes for a publisher's, which it knows as "source".
sub distribute
{
	my ($distributor, $pub, $dsn) = @_;
	my $dist = Replicate::Database->create($distributor, $pub->{name});
	$dist->sql('CREATE EXTENSION replicate');
	$dist->call('add_publisher', 'source', $dsn // $pub->dsn);
	$dist->{publisher} = $pub;
	return $dist;
}

# Like replicated_pair for [PUBLISHER, DISTRIBUTOR, SUBSCRIBER], and returns a database of each.
sub distributed_trio
{
	my ($nodes, $name, $schema, %options) = @_;
	my ($pub, $sub) = database_pair($nodes->[0], $nodes->[2], $name, $schema);
	$pub->publish;
	my $dist = distribute($nodes->[1], $pub);
	$dist->subscribe($sub, %options);
	$dist->sync;
	return ($pub, $dist, $sub);
}

# Frees a scenario's workers and slot.
sub disband
{
	my ($pub, $dist) = @_;
	$_->sql('DROP EXTENSION replicate') for $dist, $pub;
	return;
}

1;
