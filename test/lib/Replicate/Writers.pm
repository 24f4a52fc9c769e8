# Databases that all take writes, and assertions about them.
package Replicate::Writers;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Replicate::Database;
use Test::More;

our @EXPORT = qw(writable hub_and_sites mesh add_peer_call settle agree apart conflicts_of retire);

# writable(SERVER, NAME, SCHEMA): a new database with the extension.
sub writable
{
	my ($server, $name, $schema) = @_;
	my $db = Replicate::Database->create($server, $name);

	$db->sql(($schema // '') . '; CREATE EXTENSION replicate');
	return $db;
}

# Returns a publisher and its subscribers, all named after their subscriptions, once these take
# writes. Each site is a server and the options of its subscription.
sub hub_and_sites
{
	my ($server, $name, $schema, $options, @sites) = @_;
	my @nodes = writable($server, $name, $schema);

	$nodes[0]->publish(%$options);
	for my $site (@sites)
	{
		my ($site_server, %options) = @$site;

		push @nodes, writable($site_server, $name . @nodes);
		$nodes[0]->subscribe($nodes[-1], name => $nodes[-1]{name}, %options);
	}
	settle($nodes[0]);
	return @nodes;
}

sub add_peer_call
{
	my ($peer, %options) = @_;

	return
		"SELECT replicate.add_peer('p', '$peer->{name}', '"
	  . $peer->dsn . "'"
	  . join('', map { ", $_ => '$options{$_}'" } sort keys %options) . ')';
}

# Returns a peer on each server. They are called NAME1, NAME2 and so on.
sub mesh
{
	my ($name, $schema, @servers) = @_;
	my @peers =
	  map { writable($servers[$_], $name . ($_ + 1), $_ ? '' : $schema) } 0 .. $#servers;

	$peers[0]->publish(kind => 'peer');
	$peers[0]->sql(add_peer_call($_, local_name => $peers[0]{name})) for @peers[ 1 .. $#peers ];
	settle(@peers);
	return @peers;
}

# Waits for all the subscriptions of these nodes. What one link brings, another may pass on.
sub settle
{
	my @nodes = @_;
	my $is_single = $nodes[0]->sql('SELECT count(*) FROM replicate.subscriptions') == 1;

	$_->sql(
		"SELECT replicate.wait_for_sync(subscription, '$PostgreSQL::Test::Utils::timeout_default s')
		   FROM replicate.subscriptions ORDER BY subscription") for @nodes, $is_single ? () : @nodes;
	return;
}

# Tests that the nodes come to hold the same rows, and that a query then gives the expected text.
sub agree
{
	my ($nodes, $query, $expected, $test_name) = @_;
	my ($first, @others) = @$nodes;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	settle(
		  $first->sql('SELECT role FROM replicate.nodes WHERE is_local') eq 'peer'
		? @$nodes
		: $first);
	return is_deeply([ $first->sql($query), map { $_->contents } @others ],
		[ $expected, ($first->contents) x @others ], $test_name);
}

sub _for_all_subscriptions
{
	my ($nodes, $function) = @_;

	$_->sql("SELECT replicate.$function(subscription) FROM replicate.subscriptions") for @$nodes;
	return;
}

# apart(NODES, DATABASE => SQL, ...): runs the scripts in turn while no node hears of another.
sub apart
{
	my ($nodes, @scripts) = @_;

	_for_all_subscriptions($nodes, 'pause_subscription');
	$_->wait_for("SELECT bool_and(state = 'paused') FROM replicate.status") for @$nodes;
	while (my ($db, $sql) = splice @scripts, 0, 2)
	{
		$db->sql($sql);
	}
	_for_all_subscriptions($nodes, 'resume_subscription');
	return;
}

# The given columns of the conflicts since the last call, a line each.
sub conflicts_of
{
	my ($db, $columns) = @_;
	my $seen = $db->{last_conflict} // 0;

	$db->{last_conflict} = $db->sql('SELECT coalesce(max(id), 0) FROM replicate.conflicts');
	return $db->sql(
		"SELECT $columns FROM replicate.conflicts WHERE id > $seen ORDER BY table_name, key, id");
}

# Frees the workers and slots of a scenario.
sub retire
{
	my @nodes = @_;

	$_->sql('DROP EXTENSION replicate CASCADE') for @nodes;
	return;
}

1;
