# Many subscriptions of one database.
package Replicate::Sites;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use PostgreSQL::Test::Utils;
use Replicate::Database;

our @EXPORT = qw(add_sites sync_all agent_processes wait_until_shared);

# Makes a database for each name, and subscribes it under that name. Returns them by name.
sub add_sites
{
	my ($pub, $subscriber, @names) = @_;
	my %sites = map { $_ => Replicate::Database->create($subscriber, $_) } @names;

	$pub->sql(
		join ';',
		'BEGIN',
		(   map { $pub->subscribe_call($sites{$_}, name => $_, parameters => qq({"site": "$_"})) }
			  @names),
		'COMMIT');
	return %sites;
}

# Waits for the subscriptions that meet a condition on replicate.status.
sub sync_all
{
	my ($pub, $condition) = @_;

	return $pub->sql(
		sprintf
		  "SELECT count(replicate.wait_for_sync(subscription, '%d s')::text) FROM replicate.status WHERE %s",
		$PostgreSQL::Test::Utils::timeout_default,
		$condition // 'true');
}

# The query for what each agent process says of itself.
sub agent_processes
{
	return "SELECT string_agg(query, ', ' ORDER BY query) FROM pg_stat_activity
	         WHERE backend_type = 'replicate agent' AND datname = current_database()";
}

# Waits until the only agent process is a pool of so many.
sub wait_until_shared
{
	my ($pub, $count) = @_;
	return $pub->wait_for(agent_processes(), "subscriptions sharing this process: $count");
}

1;
