# Subscribers that dial their distributor.
package Replicate::Pull;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Replicate::Test;
use Test::More;

our @EXPORT = qw(start_puller pull_pair pull_call pull pulls_all drop_pair wait_for_reason
  configure);

# start_puller(NAME, SETTINGS...): a server that loads the extension, but cannot publish.
sub start_puller
{
	my ($name, @settings) = @_;

	return start_subscriber(
		$name // 'subscriber',
		"shared_preload_libraries = 'replicate'",
		'max_worker_processes = 24', @settings);
}

# Like database_pair, with the extension on both sides.
sub pull_pair
{
	my @arguments = @_;
	my ($pub, $sub) = database_pair(@arguments);

	$sub->sql('CREATE EXTENSION replicate');
	return ($pub, $sub);
}

# The statement that pulls from a database or a connection string. OPTIONS are named arguments.
sub pull_call
{
	my @arguments = @_;
	return Replicate::Database->subscribe_call(@arguments) =~
	  s/create_subscription/create_pull_subscription/r;
}

# Returns when the subscriber has its first copy.
sub pull
{
	my ($sub, $source, %options) = @_;

	$sub->sql(pull_call($source, %options));
	return $sub->sync($options{name});
}

# Like converges, but the subscriber does the waiting.
sub pulls_all
{
	my ($pub, $sub, $test_name) = @_;
	local $Test::Builder::Level = $Test::Builder::Level + 1;

	my $error = $sub->error($sub->sync_call);
	return fail($test_name) || diag($error) if $error;
	return is_deeply($sub->contents, $pub->contents, $test_name);
}

# Waits until the status of subscription "s" says that it waits for something.
sub wait_for_reason
{
	my ($db, $reason) = @_;

	return wait_until(
		sub { "$reason; the status is " . $db->status('*') },
		sub { $db->status('waiting_for') =~ $reason });
}

# configure(NODE, SETTING, VALUE): without a value, the setting is reset.
sub configure
{
	my ($node, $setting, $value) = @_;

	$node->safe_psql('postgres',
		"ALTER SYSTEM SET $setting = " . (defined $value ? "'$value'" : 'DEFAULT'));
	return $node->reload;
}

# Frees a scenario's workers and slot.
sub drop_pair
{
	my ($pub, $sub) = @_;

	$_->sql('DROP EXTENSION replicate') for $sub, $pub;
	return;
}

1;
