<?xml version="1.0" encoding="UTF-8"?>
<!-- One profile per Apache Kafka version, naming the jars that it runs from. Nothing is compiled. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>kmirror</groupId>
  <artifactId>apache-kafka</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
  <profiles>
    <profile>
      <id>4.3.2</id>
      <dependencies>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>4.3.2</version></dependency>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-tools</artifactId><version>4.3.2</version></dependency>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-streams</artifactId><version>4.3.2</version></dependency>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>connect-mirror</artifactId><version>4.3.2</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>3.9.1</id>
      <dependencies>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>3.9.1</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>2.1.1</id>
      <dependencies>
        <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.12</artifactId><version>2.1.1</version></dependency>
        <!-- Kafka 2.1's own ZooKeeper client does not work on Java 17. -->
        <dependency>
          <groupId>org.apache.zookeeper</groupId><artifactId>zookeeper</artifactId><version>3.5.9</version>
          <exclusions><exclusion><groupId>org.slf4j</groupId><artifactId>slf4j-log4j12</artifactId></exclusion></exclusions>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
