<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names the published Seata server, so that Maven gathers its jars. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>rescind.bench</groupId>
  <artifactId>seata-server</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <!-- Without Spring Boot's versions, Maven picks an SLF4J that its logging can't use. -->
  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.springframework.boot</groupId><artifactId>spring-boot-dependencies</artifactId>
        <version>2.7.17</version><type>pom</type><scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>
  <dependencies>
    <dependency>
      <groupId>io.seata</groupId><artifactId>seata-server</artifactId><version>2.0.0</version>
      <exclusions>
        <exclusion><groupId>org.slf4j</groupId><artifactId>slf4j-log4j12</artifactId></exclusion>
        <exclusion><groupId>javax.servlet</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
  </dependencies>
</project>
