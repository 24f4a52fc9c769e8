# Runs each case of test/migrations in a schema of its own, in a database that is wholly published.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Schema;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher(undef, 'max_prepared_transactions = 2');
my $subscriber = start_subscriber();
$_->safe_psql('postgres', 'CREATE ROLE alice; CREATE ROLE bob') for $publisher, $subscriber;

my ($pub, $sub);
my $number = 0;
for my $case (map { split /^-- \@case /m, slurp_file($_) } glob 'test/migrations/*.sql')
{
	my ($name, $script) = split /\n/, $case, 2 or next;
	my $schema = 'case_' . ++$number;

	($pub, $sub) = replicated_pair($publisher, $subscriber, $schema) unless $pub;
	next
	  if is($pub->error("CREATE SCHEMA $schema; SET search_path = $schema;\n$script"), '', $name)
	  && mirrors($pub, $sub, $name);

	# One failure must not spoil the other cases.
	$pub->sql('SET session_replication_role = replica; DROP EXTENSION replicate');
	undef $pub;
}

done_testing();
