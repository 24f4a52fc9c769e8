# Two sites, each with an OLTP server and a reporting server that takes a subset, share a distributor.

use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Disaster;
use Replicate::Distributor;
use Replicate::Test;
use Test::More;

my $dist = Replicate::Database->create(start_distributor(), 'distribution');
$dist->sql('CREATE EXTENSION replicate');

my @sites;
for my $name (qw(east west))
{
	my ($oltp, $reports) = database_pair(
		start_publisher("${name}_oltp"),
		start_subscriber("${name}_reports"),
		$name, $BANK);
	$oltp->sql(
		q{
		SELECT replicate.create_publication('p', '{journal}');
		SELECT replicate.add_article('p', 'account', row_filter => 'id <= 50');
		SELECT replicate.add_article('p', 'ledger', row_filter => 'account <= 50');
	});
	$dist->call('add_publisher', $name, $oltp->dsn);
	my $load = start_load($oltp);
	$dist->subscribe($reports, name => $name, publisher => $name);
	push @sites, { name => $name, oltp => $oltp, reports => $reports, load => $load };
}
$dist->sync($_->{name}) for @sites;

# Every transaction adds one to a balance and a row to the ledger.
my $is_consistent = 'SELECT (SELECT sum(balance) FROM account) = (SELECT count(*) FROM ledger)';
for my $victim ($dist, map { @$_{qw(oltp reports)} } @sites)
{
	crash($victim->{node});
	for my $site (grep { $_->{oltp} == $victim } @sites)
	{
		$victim->stop_pgbench($site->{load});
		$site->{load} = start_load($victim);
	}
	more_rows($_->{reports}) for @sites;
	is(join('', map { $_->{reports}->sql($is_consistent) } @sites),
		'tt', 'whole transactions flow after a crash of ' . $victim->{node}->name);
}

my $subset = q{
	SELECT * FROM account WHERE id <= LAST ORDER BY id;
	SELECT * FROM ledger WHERE account <= LAST ORDER BY id;
	SELECT * FROM journal ORDER BY 1};
for my $site (@sites)
{
	$site->{oltp}->stop_pgbench($site->{load});
	$dist->sync($site->{name});
	is( $site->{reports}->sql($subset =~ s/LAST/100/gr),
		$site->{oltp}->sql($subset =~ s/LAST/50/gr),
		"$site->{name} ends equal");
}
is( $dist->sql(
		"TABLE replicate.conflicts; SELECT * FROM replicate.history WHERE event IN ('gap', 'mending')"
	),
	'',
	'through the stream alone');

done_testing();
